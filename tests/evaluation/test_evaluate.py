import shutil

import nets
import pytest
import torch
from sklearn import metrics as sklearn
from worlds import labelled, oracle

import dubito
from dubito import DubitoError


def test_it_equals_scikit_learn_whatever_the_batching():
    predictor, images = dubito.wrap(nets.segmenter(), "segmentation", samples=4), 3 * nets.images(6)
    targets = torch.randint(4, (6, 20, 24), generator=torch.Generator().manual_seed(0))
    targets[0] = targets[:, :3] = 255
    found = dubito.evaluate(predictor, zip(images.split(4), targets[:, None].byte().split(4), strict=True))
    out, known = predictor(images), targets != 255
    truth, labels = targets[known], out.labels[known]
    expected = {
        "accuracy": sklearn.accuracy_score(truth, labels),
        "miou": sklearn.jaccard_score(truth, labels, average="macro"),
        "nll": sklearn.log_loss(truth, out.probs.movedim(1, -1)[known].numpy()),
        "auroc_total": sklearn.roc_auc_score(truth != labels, out.total[known]),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=5e-4)


def test_class_255_is_a_class_where_there_are_more():
    logits = torch.eye(300)[[255, 7]]
    metrics = dubito.evaluate(dubito.wrap(oracle(300), "classification", "none"), [(logits, [255, 8])])
    assert metrics["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (torch.full((2, 20, 24), 11), "id 11"),
        (torch.zeros(2, 10, 12), r"shape \(2, 10, 12\)"),
        (torch.full((2, 20, 24), 0.5), "fractions"),
        (torch.full((2, 20, 24), 255), "Every target is ignored"),
        (None, "no targets"),
    ],
)
def test_bad_targets(targets, message):
    with pytest.raises(DubitoError, match=message):
        dubito.evaluate(dubito.wrap(nets.segmenter(), "segmentation", samples=2), [(nets.images(), targets)])


def test_masks_of_0_and_255_are_not_read_as_background_and_void():
    predictor, masks = dubito.wrap(nets.segmenter(1), "segmentation", samples=2), nets.images()[:, 0] > 0
    for use in (predictor.calibrate, lambda batches: dubito.evaluate(predictor, batches)):
        with pytest.raises(DubitoError, match="only 0 and 255"):
            use([(nets.images(), masks.byte() * 255)])
    assert dubito.evaluate(predictor, [(nets.images(), masks)])["images"] == 2


def test_a_report_keeps_the_file_that_is_there_and_checks_its_place_first(tmp_path, no_charts):
    predictor, report = dubito.wrap(oracle(), "classification", "none"), tmp_path / "report.html"
    report.write_text("my own page")
    for overwrite in (False, True):
        dubito.evaluate(predictor, labelled(20), report=report, overwrite=overwrite)
        assert sorted(each.name for each in tmp_path.iterdir()) == ["report.1.html", "report.html"]
    assert (tmp_path / "report.1.html").read_text() == "my own page"
    for place in (tmp_path, report / "inside.html"):
        with pytest.raises(DubitoError, match="give a f"):
            dubito.evaluate(predictor, map(pytest.fail, ["the work began"]), report=place)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_report_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    hostile = "<script>document.title = 'run'</script> $x^$"
    predictor = dubito.wrap(nets.segmenter(), "segmentation", samples=4, class_names=[hostile] * 4)
    batch = dubito.Batch(9 * nets.images(), nets.images()[:, 0].gt(0).long(), sources=[hostile, "b.png"])
    dubito.evaluate(predictor, [batch], report=tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.set_viewport_size({"width": 390, "height": 700})
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() == "dubito: Can you trust it?" and hostile in page.inner_text("body")
        assert page.locator("#verdict").bounding_box()["y"] < 200
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 10 and all(widths)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
