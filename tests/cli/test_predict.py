import csv
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dubito
from dubito.data.video import VideoReader, VideoWriter
from dubito.predictor.stream import Stream


def rows(path="out/summary.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_video(path, times, size=(35, 51)):
    with VideoWriter(path, 10) as writer:
        for seed, time in enumerate(times):
            writer.write(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8), time)


def frame_times(path):
    with VideoReader(path) as video:
        return [frame.time for frame in video]


def test_help_does_not_import_torch():
    code = "import sys, dubito.cli; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_folder_gives_what_python_gives(run, tiny, photo):
    names = ["in/a/1.jpg", "in/b/1.jpg", "in/b/1.png", "in/frame2.png", "in/frame10.png"]
    for seed, name in enumerate(names):
        photo(name, seed)
    run(f"predict in {tiny} --size 16x16 --out out")
    assert [row["source"] for row in rows()] == names
    assert len(list(Path("out").rglob("*.npz"))) == len(list(Path("out").rglob("*.overlay.jpg"))) == 5
    predictor = dubito.load("net.py:segmenter", task="segmentation", samples=4, size=(16, 16))
    expected, saved = predictor.predict("in/a/1.jpg"), np.load("out/a/1.npz")
    assert (saved["labels"] == expected.labels[0].numpy()).mean() > 0.999
    for name in ("total", "aleatoric", "epistemic"):
        np.testing.assert_allclose(saved[name], getattr(expected, name)[0], atol=1e-6)
    by_doubt = [row["source"] for row in sorted(rows(), key=lambda row: -float(row["total"]))]
    assert re.findall(r">(in/[^<]+)</a>", Path("out/report.html").read_text()) == by_doubt


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("classifier --task classification", {"labels": (), "probs": (5,), "total": ()}),
        ("classifier --task regression", {"mean": (5,), "total": (5,)}),
        ("segmenter --task regression", {"mean": (4, 30, 41)}),
    ],
)
def test_other_tasks(run, tiny, photo, model, keys):
    run(f"predict {photo('a.png')} --out out --model net.py:{model}")
    assert {name: np.load("out/a.npz")[name].shape for name in keys} == keys
    assert float(rows()[0]["epistemic"]) > 0


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_an_enlarged_map_is_saved_at_its_own_size(run, photo, task):
    Path("net.py").write_text("from torch.nn import *\nbuild = lambda: Sequential(Conv2d(3, 8, 1), PixelShuffle(2))")
    write_video("drive.mp4", [0, 0.1])
    run(f"predict {photo('a.png')} drive.mp4 --out out --model net.py:build --task {task} --method none")
    assert np.load("out/a.npz")["total"].shape[-2:] == (60, 82) and len(rows()) == 3


def test_a_video_keeps_every_frame_and_its_time(run, tiny):
    times = [0, 0.1, 0.15, 0.9, 1.0]
    write_video("drive.mp4", times)
    run(f"predict drive.mp4 {tiny} --out out")
    assert [(int(row["frame"]), float(row["time"])) for row in rows()] == list(enumerate(times))
    assert frame_times("out/drive.mp4") == pytest.approx(times)
    page = Path("out/report.html").read_text()
    assert sorted(re.findall(r'href="#(card-\d)"', page)) == re.findall(r'id="(card-\d)"', page) == ["card-1", "card-2"]


def test_a_truncated_video_keeps_what_decoded(run, tiny):
    write_video("drive.mp4", np.arange(30) / 10)
    Path("drive.mp4").write_bytes(Path("drive.mp4").read_bytes()[:-9000])
    assert "cut off" in run(f"predict drive.mp4 {tiny} --out out", status=1)
    assert 5 < len(frame_times("out/drive.mp4")) == len(rows()) < 30


def test_an_interrupted_video_stays_playable_and_is_redone(run, tiny, monkeypatch):
    write_video("drive.mp4", np.arange(6) / 10)
    with monkeypatch.context() as patch:
        calls, predict = iter(range(9)), Stream._job_for

        def interrupted(*arguments):
            if next(calls) == 3:
                raise KeyboardInterrupt
            return predict(*arguments)

        patch.setattr(Stream, "_job_for", interrupted)
        run(f"predict drive.mp4 {tiny} --out out", status=130)
    assert len(frame_times("out/drive.mp4")) == len(rows()) == 3
    run(f"predict drive.mp4 {tiny} --out out")
    assert len(frame_times("out/drive.mp4")) == len(rows()) == 6


def test_a_broken_file_is_named_and_the_rest_finish(run, tiny, photo):
    photo("in/a.png"), photo("in/c.png")
    Path("in/b.jpg").write_text("not an image")
    message = run(f"predict in {tiny} --out out", status=1)
    assert "in/b.jpg" in message and message.count("\n") == 1
    assert len(rows()) == 2 and "in/b.jpg" in Path("out/report.html").read_text()


def test_a_rerun_resumes_and_never_overwrites_unasked(run, tiny, photo):
    photo("in/a.png")
    run(f"predict in {tiny} --out out")
    written = Path("out/a.npz").stat().st_mtime_ns
    photo("in/b.png", 1)
    run(f"predict in {tiny} --out out")
    assert len(rows()) == 2
    assert "other settings (seed)" in run(f"predict in {tiny} --out out --seed 1", status=1)
    assert "was made from in/a.png" in run(f"predict {photo('other/a.png', 2)} {tiny} --out out", status=1)
    assert Path("out/a.npz").stat().st_mtime_ns == written
    run(f"predict in/a.png {tiny} --out out --seed 1 --overwrite")
    assert len(rows()) == 1 and not Path("out/b.npz").exists()


def test_other_peoples_files_and_the_inputs_are_safe(run, tiny, photo):
    photo("a.png")
    Path("a.npz").write_text("mine")
    assert "a.npz already exists" in run(f"predict a.png {tiny} --out .", status=1)
    write_video("drive.mp4", [0, 0.1])
    assert "replace the input" in run(f"predict drive.mp4 {tiny} --out . --overwrite", status=1)
    assert Path("a.npz").read_text() == "mine"


def test_overwrite_spares_what_it_did_not_write(run, tiny, photo):
    photo(f"in/{'a' * 248}.png"), photo("in/b.png")
    Path("in/b.npz").write_text("mine")
    for seed in (0, 1):
        run(f"predict in {tiny} --out in --no-maps --overwrite --seed {seed}")
    assert Path("in/b.npz").read_text() == "mine" and len(rows("in/summary.csv")) == 2
    photo("both/a.jpg"), photo("both/a.overlay.jpg")
    assert "replace the input" in run(f"predict both {tiny} --out both --overwrite", status=1)


def test_results_inside_the_input_folder_are_not_inputs(run, tiny, photo):
    photo("in/a.png")
    for _ in range(2):
        run(f"predict in {tiny} --out in")
    assert len(rows("in/summary.csv")) == 1


def test_the_results_of_another_run_are_not_inputs(run, tiny, photo):
    photo("in/a.png"), photo("in/b.png", 1)
    run(f"predict in {tiny} --out in/results")
    assert "Chose 2" in run(f"rank in {tiny}")


def test_names_stay_text(run, tiny, photo):
    photo("=1+1 <img src=x> é.png")
    names = ",".join(["=cmd<b>"] * 5)
    run("predict . --out out --model net.py:classifier --task classification --class-names", names)
    assert (rows()[0]["source"], rows()[0]["label"]) == ("./=1+1 <img src=x> é.png", "'=cmd<b>")
    assert "<img src=x>" not in Path("out/report.html").read_text()


def test_a_rotated_photo_comes_out_upright(run, tiny, photo):
    upright, exif = Image.open(photo("in/upright.png")), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("in/rotated.png", exif=exif)
    run(f"predict in {tiny} --out out")
    assert np.array_equal(np.load("out/rotated.npz")["total"], np.load("out/upright.npz")["total"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png", "missing.png does not exist"),
        ("a.png --model nonsense", "no saved folder or model name"),
        ("a.png --model timm:nonsense", "Cannot create timm:nonsense"),
        ("a.png --model net.py:nothing", "defines no function"),
        ("a.png --model net.py:segmenter", "give task"),
        ("a.png --model net.py:segmenter --task classification", "use task 'segmentation'"),
        ("a.png --model net.py:classifier --task classification --weights net.pt", "do not fit"),
        ("a.png --model net.py:segmenter --weights a.png", "Cannot read weights"),
        ("a.png --size big", "not a size"),
    ],
)
def test_bad_input_gets_one_line(run, tiny, photo, arguments, message):
    photo("a.png")
    printed = run(f"predict {arguments} --out out", status=1)
    assert message in printed and printed.count("\n") == 1
