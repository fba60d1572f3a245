import json
import tarfile

import pytest
import safetensors.torch
import torch
from predictor.first_release import make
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


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with tarfile.open(make.ARCHIVE) as archive:
        archive.extractall(root := tmp_path_factory.mktemp("first_release"), filter="data")
    return root


@pytest.mark.filterwarnings("error:.*are left out")
@pytest.mark.parametrize("name", [name for name in make.HOME_MADE | make.BUILT if name != "sigmoid"])
def test_a_folder_that_it_saved_gives_what_it_gave(name, folders):
    """Those with a model from transformers also hold the names that its release 5.2 gave to modules and tensors."""
    loaded = dubito.load(folders / name, make.HOME_MADE[name][0]() if name in make.HOME_MADE else None)
    expected = safetensors.torch.load_file(folders / name / "outputs.safetensors")
    found = make.outputs_of(loaded, expected.pop("input"))
    torch.testing.assert_close({key: found.get(key) for key in expected}, expected, atol=1e-3, rtol=2e-3)


def test_a_folder_in_which_it_misread_a_sigmoid_opens_and_asks_to_be_fitted_again(folders):
    loaded = dubito.load(folders / "sigmoid", make.HOME_MADE["sigmoid"][0]())
    assert (
        loaded.calibration
        and safetensors.torch.load_file(folders / "sigmoid/outputs.safetensors")["probs"][:, 1].min() > 0.5
    )
    with pytest.raises(dubito.DubitoError, match="fit it again"):
        loaded(torch.ones(1, 3, 8, 8))


@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize("options", [{"fitted": False}, {"rate": 0.01}])
def test_its_way_of_reading_outputs_is_kept_only_with_what_was_fitted_on_it(options, folders):
    images = torch.ones(1, 3, 8, 8)
    loaded = dubito.load(folders / "sigmoid", make.HOME_MADE["sigmoid"][0](), **options)
    torch.testing.assert_close(loaded.plain()(images).probs[:, 1:], loaded.model.eval()(images))
    with pytest.raises(dubito.DubitoError, match="output_key"):
        dubito.load(folders / "two heads", make.TwoHeads(), **options)(images)
