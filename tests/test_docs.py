import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = ("python", "calibration", "video", "methods", "training", "objects")


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_first_example_runs(page, tmp_path, monkeypatch, quick_fits):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1], names)
    assert names["out"].total.isfinite().all()


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
