import json

import pytest
import torch
from small_tasks import fitted, world

import dubito


@pytest.mark.parametrize("kind", ["segmentation", "depth"])
def test_a_folder_without_the_later_options_opens_whole(kind, tmp_path, quick_fits):
    each = world(kind)
    (p := fitted(kind, "dropout").calibrate(each.val)).save(tmp_path)
    settings = json.loads((tmp_path / "dubito.json").read_text())
    later = ("posterior", "within", "keep_aspect", "noise_variance", "noise_shape")
    for part in (settings, settings["method"]["options"], settings["preprocess"], settings["calibration"]):
        for name in later:
            part.pop(name, None)
    for name in ("noise", "noise_variance"):
        settings["task"]["options"].pop(name, None)
    (tmp_path / "dubito.json").write_text(json.dumps(settings))
    loaded = dubito.load(tmp_path, each.model)
    assert loaded.describe() == p.describe() and loaded.calibration and loaded.novelty
    torch.testing.assert_close(loaded(each.val[0][0]).total, p(each.val[0][0]).total)
