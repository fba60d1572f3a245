"""Common faults of uncertainty tools that cut across the parts, and so have no other home."""

import copy
import csv
import itertools
import weakref
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import nets
import numpy as np
import pytest
import torch
from cli.conftest import photo, run, tiny  # noqa: F401
from PIL import Image
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.data.video import VideoReader, VideoWriter
from dubito.metrics.calibration import CalibrationHistogram
from dubito.metrics.grading import grade
from dubito.objects.proofreading import Doubt

# ruff: noqa: F811
ODD = '=cmd|\' <script>"x",&amp;\n{{7}} $x^$ #?%41'
PIXELS = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)


def peak_bytes(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("runner", ["fast", "plain"])
def test_memory_does_not_grow_with_the_draws(runner):
    images = nets.images(1, 384, 384)
    few, many = (dubito.wrap(nets.segmenter(19), "segmentation", samples=n, runner=runner) for n in (12, 48))
    few(images), many(images)
    assert peak_bytes(lambda: many(images)) < 1.2 * peak_bytes(lambda: few(images))


@pytest.mark.parametrize("job", ["stream", "evaluate"])
def test_earlier_inputs_are_let_go(job):
    predictor, seen, held = dubito.wrap(nets.segmenter(), "segmentation", samples=2), [], []

    def inputs(make):
        for _ in range(40):
            held.append(sum(each() is not None for each in seen))
            seen.append(weakref.ref(item := make()))
            yield item

    if job == "stream":
        results = [weakref.ref(out.probs) for out in predictor.stream(inputs(PIXELS.copy))]
        assert len(results) == 40 and sum(each() is not None for each in results) <= 2
    else:
        dubito.evaluate(predictor, ((images, images[:, 0].gt(0).long()) for images in inputs(nets.images)))
    assert len(held) == 40 and max(held) <= 8


def test_laplace_maps_take_one_pass_and_little_memory():
    model, images, calls = nets.segmenter(19, rate=0), nets.images(4, 64, 64), []
    data = [(images, images[:, 0].gt(0).long())]
    predictor = dubito.wrap(model, "segmentation", "laplace", prior_precision=1.0).fit(data)
    assert predictor(images[:1]).epistemic.std() > 0
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert peak_bytes(lambda: predictor(images[:1])) < 20e6 and len(calls) == 1


def test_logits_that_look_like_probabilities_are_still_logits():
    values = torch.tensor([[0.7, 0.2, 0.1]])
    assert_close(dubito.wrap(nn.Identity(), "classification", "none")(values).probs, values.softmax(1))
    assert_close(dubito.wrap(nn.Identity(), "classification", "none", outputs="probs")(values).probs, values)


def test_ece_is_exact_past_four_billion_pixels():
    probs, histogram = torch.tensor([0.94, 0.06]).view(1, 2, 1).repeat(1, 1, 10), CalibrationHistogram()
    graded = grade(probs, torch.eye(10)[:1].long(), None, None)
    histogram.add(graded)
    for _ in range(29):
        histogram.merge(copy.deepcopy(histogram))
    histogram.add(graded)
    assert histogram.reliability().count.sum() == 10 * 2**29 + 10
    assert histogram.result()["ece"] == pytest.approx(probs[0, 0, 0].item() - 0.9, abs=1e-12)


def test_a_cluttered_folder_gives_what_a_clean_one_gives(run, tiny):
    clean = Image.fromarray(PIXELS[..., 0]).convert("RGB")
    Path("in").mkdir()
    modes = {"clean.png": "RGB", "grey.PNG": "L", "é a.png": "RGBA", "ink.tif": "CMYK", "web.webp": "RGB"}
    for name, mode in modes.items():
        clean.convert(mode).save(f"in/{name}", lossless=True)
    for name in (".DS_Store", "._clean.jpg"):
        Path("in", name).write_bytes(b"\0\5\26\7")
    run(f"predict in {tiny} --out out")
    table = rows("out/summary.csv")
    assert len(table) == len(modes) and len({(row["total"], row["epistemic"]) for row in table}) == 1


def test_a_listed_time_leads_to_the_scored_frame_at_a_variable_rate(run, tiny):
    with VideoWriter("drive.mp4", 10) as writer:
        for number, time in enumerate([0, 0.02, 0.9, 1.0, 3.5]):
            writer.write(PIXELS // (number + 1), time)
    run(f"rank drive.mp4 --top 3 --out top.csv {tiny}")
    with VideoReader("drive.mp4") as video:
        frames = {round(frame.time, 3): frame for frame in video}
    predictor = dubito.load("net.py:segmenter", weights="net.pt", task="segmentation", samples=4)
    assert len(rows("top.csv")) == 3
    for row in rows("top.csv"):
        frame = frames[float(row["time"])]
        assert frame.index == int(row["frame"])
        assert float(row["score"]) == pytest.approx(predictor.predict(frame.image).total.mean().item(), rel=1e-4)


def test_a_colour_means_the_same_doubt_in_every_frame():
    def picture(right):
        logits = torch.zeros(1, 2, 24, 32)
        logits[:, 0, :, :16], logits[:, 0, :, 16:] = 1.5, right
        predictor = dubito.wrap(nn.Identity(), "segmentation", "none")
        return predictor.task.view().overlay(PIXELS, predictor(logits))

    # The left half is the most doubtful place of one frame, and the least doubtful of the other.
    first, second = (np.array_split(picture(right), 3, axis=1)[1] for right in (0.1, 6))
    changed = (first != second).any(2)
    assert changed.any() and not changed[:, : changed.shape[1] // 3].any()
    legend = first[changed.any(1).nonzero()[0].max() + 1 :]
    assert len(np.unique(legend.reshape(-1, 3), axis=0)) > 100


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text("utf-8"))
        assert "script" not in self.tags

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data


def test_predict_and_rank_keep_names_as_text(run, tiny, photo):
    photo(f"{ODD}.png"), photo("javascript:x.png")
    Path(f"{ODD} broken.png").touch()
    with VideoWriter(f"{ODD} clip.mp4", 10) as writer:
        writer.write(PIXELS, 0), writer.write(PIXELS, 1)
    model = "--model net.py:classifier --task classification"
    run(f"rank . --top 4 --out top.csv {model}", status=1)
    run(f"predict . --out out {model} --class-names", ",".join([ODD.replace(",", "")] * 5), status=1)
    page, sources = Page("out/report.html"), {f"./{ODD}.png", f"./{ODD} clip.mp4", "javascript:x.png"}
    assert f"{ODD}.png" in page.text and f"{ODD} clip.mp4" in page.text and "broken.png" in page.text
    for link in (each.partition("#")[0] for each in page.links):
        assert ":" not in link and Path("out", unquote(link)).exists()
    assert {row["source"] for row in rows("out/summary.csv")} == sources
    assert {row["label"] for row in rows("out/summary.csv")} == {"'" + ODD.replace(",", "")}
    assert {row["source"] for row in rows("top.csv")} == sources


def test_evaluate_and_shift_keep_names_as_text(run, tiny, photo):
    photo(f"data/images/{ODD}.png", size=(24, 32))
    Path("data/masks").mkdir()
    Image.fromarray(PIXELS[..., 0] % 4).save(f"data/masks/{ODD}.png")
    Path("net.py").rename(f"{ODD}.py")
    names = ",".join(f"{ODD.replace(',', '')}{number}" for number in range(4))
    options = ["--task", "segmentation", "--model", f"{ODD}.py:segmenter", "--class-names", names]
    run("evaluate --data data --json m.json", *options)
    assert f"{ODD}.png" in Page("m.html").text
    run("shift --data data --kind noise --levels 2", *options)
    assert ODD in Page("dubito-shift/report.html").text
    assert {row["model"] for row in rows("dubito-shift/shift.csv")} == {f"'{ODD}.py:segmenter"}


def test_the_proofreading_list_keeps_names_as_text(run, photo, monkeypatch):
    monkeypatch.setattr(
        "dubito.tasks.views.objects.likely_mistakes", lambda _: [Doubt("merge", (1,), 0.25, (0, 0, 9, 9))]
    )
    Path("net.py").write_text("from dubito.models import EmbeddingFPN\nbuild = lambda: EmbeddingFPN('test_resnet')")
    photo(f"{ODD}.png", size=(32, 32))
    run("predict . --out out --model net.py:build --method none")
    assert [(row["source"], row["kind"]) for row in rows("out/proofreading.csv")] == [(f"./{ODD}.png", "merge")]
