"""The manual's examples run, in a folder that holds the files which they name."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
import typer
from PIL import Image

from dubito.cli import app
from dubito.data.render import render_drive
from dubito.data.video import VideoWriter
from dubito.posteriors import POSTERIORS
from dubito.signals import LEARNERS
from dubito.tasks import TASKS

ROOT = Path(__file__).parent.parent
PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
BLOCK = re.compile(r'```(python|sh)(?: title="(.+?)")?\n(.*?)```', re.S)


def commands_in(block):
    """A command that torchrun starts is run here as one process; tests/cli/test_scale.py starts several."""
    return [shlex.split(line, comments=True) for line in re.findall(r"^(?:torchrun .*-m )?dubito (.*)", block, re.M)]


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture(scope="module")
def drive():
    return list(render_drive(frames=6, size=(64, 96)))


@pytest.fixture
def files(tmp_path, monkeypatch, drive, quick_fits):
    monkeypatch.chdir(tmp_path)
    with VideoWriter("drive.mp4", 15) as writer:
        for number, frame in enumerate(drive):
            writer.write(frame.image, frame.time)
            for change, split in enumerate(("train", "val", "test")):  # an exact copy would not count as held out
                save(f"data/{split}/images/{number}.png", frame.image ^ change)
                save(f"data/{split}/masks/{number}.png", (frame.labels % 3).astype(np.uint8))
    for path in ("photo.jpg", "photos/1.jpg", "frames/1.jpg"):
        save(path, drive[0].image)
    rng = np.random.default_rng(0)
    save("slides/1.png", rng.integers(4096, size=(100, 150), dtype=np.uint16))
    Path("scans").mkdir()
    nibabel.save(nibabel.Nifti1Image(rng.integers(-1000, 900, (24, 24, 9), np.int16), np.eye(4)), "scans/chest.nii.gz")
    learners = list(LEARNERS)
    yield
    LEARNERS[:] = learners
    POSTERIORS.pop("jitter", None), TASKS.pop("log_depth", None)


@pytest.mark.parametrize(
    "page", sorted(page for page, text in PAGES.items() if "```python" in text or "how-to" in page)
)
def test_every_example_runs(page, files):
    """The commands of the reference pages download or train for minutes, so they are only parsed, below."""
    names, runs_commands = {}, "how-to" in page or "index" in page
    if re.search("import .*onnxruntime", PAGES[page]):
        pytest.importorskip("onnxruntime")
    if "best.pt" in PAGES[page]:
        torch.save(smp.FPN("resnet18", encoder_weights=None, classes=3).state_dict(), "best.pt")
    for language, file, block in BLOCK.findall(PAGES[page]):
        if file:
            Path(file).write_text(block)
        elif language == "python" and ("torch.jit" not in block or hasattr(torch.jit, "script")):
            exec(block, names)
        for command in commands_in(block) if runs_commands else ():
            assert not app(command, standalone_mode=False)
            assert Path(command[command.index("--out" if "--out" in command else "--json") + 1]).exists()
    assert "out" not in names or names["out"].total.isfinite().all()


def test_every_command_has_only_options_that_exist():
    group = typer.main.get_command(app)
    commands = [each for text in PAGES.values() for *_, block in BLOCK.findall(text) for each in commands_in(block)]
    assert len(commands) > 25
    for name, *arguments in commands:
        group.commands[name].make_context(name, arguments)


def test_the_manual_builds_with_every_link_and_the_api(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    page = (tmp_path / "api.html").read_text()
    assert all(name in page for name in ("pixel_range", "BayesLinear", "metropolis_hastings", "ClassMetrics"))


@pytest.mark.parametrize("page", sorted(page for page in PAGES if not page.startswith("docs")))
def test_links_lead_to_files_and_headings(page):
    """MkDocs checks those of the pages under docs/."""
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        assert (ROOT / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target or page], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/design.md"])
def test_the_source_files_that_a_page_names_exist(page):
    folders = ROOT, ROOT / "src" / "dubito", ROOT / "tests"
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", PAGES[page])
    assert paths and not [path for path in paths if not any((folder / path).exists() for folder in folders)]


@pytest.mark.parametrize("name", ["coin", "vae", "neural_process"])
def test_each_example_draws_its_picture(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name, "5"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert next(tmp_path.rglob("*.png")).stat().st_size > 1000
