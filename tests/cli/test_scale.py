"""Several processes, killed runs and long videos all end with the files of one undisturbed process."""

import csv
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from cli import driver
from PIL import Image

import dubito
from dubito.checkpoints.journal import Entry, Journal
from dubito.data.video import VideoReader, VideoWriter
from dubito.evaluation.comparison import Comparison
from dubito.evaluation.state import packed, unpacked
from dubito.jobs.predict import PredictJob
from dubito.jobs.rank import RankJob
from dubito.jobs.results import ResultsFolder
from dubito.jobs.summary import write_summary

TESTS = Path(__file__).parent.parent
COMMANDS = {
    "predict": "predict in {model} --out {out}/predict",
    "rank": "rank in {model} --top 9 --every 3 --out {out}/rank.csv",
    "evaluate": "evaluate --data data {model} --json {out}/metrics.json",
}


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    for (module, name), value in driver.SHORT.items():
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def command(tmp_path, run, tiny, photo):
    for seed in range(7):
        photo(f"in/{seed}.png", seed), photo(f"data/images/{seed}.png", seed)
        (tmp_path / "data/masks").mkdir(exist_ok=True)
        mask = np.random.default_rng(seed).integers(4, size=(30, 41), dtype=np.uint8)
        Image.fromarray(mask).save(f"data/masks/{seed}.png")
    write_pan("in/drive.mp4", 29), write_pan("in/exact.mp4", 16)
    return lambda name, out: COMMANDS[name].format(model=tiny, out=out)


def write_pan(path, frames):
    wall = np.asarray(
        Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 30, 3), dtype="u1")).resize((240, 48))
    )
    with VideoWriter(path, 10) as writer:
        for frame in range(frames):
            writer.write(np.ascontiguousarray(wall[:, frame : frame + 64]), frame / 10)


def launch(*arguments, **environment):
    paths = os.pathsep.join(map(str, [TESTS, Path(dubito.__file__).parent.parent]))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(torch.get_num_threads())} | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_files(first, second):
    first, second = files(first), files(second)
    assert first and first.keys() == second.keys()
    assert [name for name in first if first[name] != second[name]] == []


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_two_processes_write_what_one_writes(run, command):
    Path("in/broken.jpg").write_text("no image")
    for name in COMMANDS:
        run(command(name, "one"), status=int(name != "evaluate"))
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
    ]
    done = launch(*torchrun, "--local-addr=localhost", driver.__file__, *(command(name, "two") for name in COMMANDS))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("in/broken.jpg") == 2 and done.stdout.count("Finished 9 of 10") == 1
    assert_same_files("one", "two")


@pytest.mark.parametrize(
    ("name", "kill_at", "work", "left"),
    [
        ("predict", 8, (PredictJob, "do_image"), 4),
        ("predict", 20, (PredictJob, "do_part"), 4),
        ("rank", 10, (RankJob, "do_part"), 4),
        ("evaluate", 5, (Comparison, "add_all"), 3),
    ],
)
def test_a_killed_run_does_only_the_rest_and_ends_with_the_same_files(
    run, command, monkeypatch, name, kill_at, work, left
):
    run(command(name, "calm"))
    assert launch(driver.__file__, command(name, "killed"), KILL_AT=str(kill_at)).returncode == -9
    calls, original = [], getattr(*work)
    monkeypatch.setattr(*work, lambda *arguments: calls.append(original(*arguments)))
    run(command(name, "killed"))
    assert len(calls) == left
    assert_same_files("calm", "killed")


def test_a_killed_overwrite_goes_on_and_a_finished_one_starts_anew(run, command, monkeypatch):
    overwrite = command("predict", "out") + " --overwrite"
    run(overwrite)
    assert launch(driver.__file__, overwrite, KILL_AT="8").returncode == -9
    calls, original = [], PredictJob.do_image
    monkeypatch.setattr(PredictJob, "do_image", lambda *arguments: calls.append(original(*arguments)))
    assert [(run(overwrite), len(calls))[1] for _ in range(2)] == [4, 4 + 7]


def test_no_chosen_frame_takes_the_place_of_another(run, tiny, photo):
    photo("in/clip_000000.png"), write_pan("in/clip.mp4", 1), write_pan(f"in/{'a' * 248}.mp4", 2)
    for _ in range(2):
        assert "Chose 4" in run(f"rank in {tiny} --frames chosen")
    assert len(list(Path("chosen").iterdir())) == 4
    assert "give their folder" in run(f"rank in {tiny} --labelled", *sorted(Path("chosen").iterdir()), status=1)


@pytest.mark.parametrize("name", ["rank", "evaluate"])
def test_what_a_killed_run_found_is_dropped_once_the_input_changes(run, command, photo, name):
    assert launch(driver.__file__, command(name, "killed"), KILL_AT="5").returncode == -9
    photo("in/0.png", 99), photo("data/images/0.png", 99)
    run(command(name, "calm")), run(command(name, "killed"))
    assert_same_files("calm", "killed")


def test_a_video_in_parts_is_the_video_as_one_stream(run, tiny):
    write_pan("drive.mp4", 45)
    run(f"predict drive.mp4 {tiny} --out out")
    predictor = dubito.load("net.py:segmenter", task="segmentation", samples=4)
    expected = [float(out.epistemic.mean()) for out in predictor.stream("drive.mp4")]
    assert [float(row["epistemic"]) for row in rows("out/summary.csv")] == pytest.approx(expected, rel=0.01)
    with VideoReader("out/drive.mp4") as video:
        assert [frame.time for frame in video] == pytest.approx(np.arange(45) / 10)
    assert sorted(path.name for path in Path("out").iterdir() if path.is_dir()) == []


@pytest.mark.parametrize("other_size", [(30, 41), (22, 35)])
def test_many_images_at_once_give_what_python_gives(run, tiny, photo, request, monkeypatch, other_size):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    pytest.importorskip("onnxruntime")
    from dubito.engines.frozen import Session

    runs, session = [], Session.__call__
    monkeypatch.setattr(Session, "__call__", lambda *arguments: runs.append(1) or session(*arguments))
    paths = [photo(f"in/{seed}.png", seed, other_size if seed == 9 else (30, 41)) for seed in range(20)]
    Path("in/0.jpg").write_text("no image")
    run(f"predict in {tiny} --samples 12 --out out", status=1)
    run(f"rank in {tiny} --samples 12 --top 20", status=1)
    predictor = dubito.load("net.py:segmenter", task="segmentation", samples=12)
    expected = [float(predictor.predict(path).total.mean()) for path in paths]
    assert [float(row["total"]) for row in rows("out/summary.csv")] == pytest.approx(expected, abs=1e-6)
    assert sorted(float(row["score"]) for row in rows("to-label.csv")) == pytest.approx(sorted(expected), abs=1e-6)
    assert (len(runs) >= 40) == (other_size == (30, 41))


def test_objects_merge_to_the_metrics_of_one_pass():
    from objects.scenes import discs

    from dubito.core.objects import Objects
    from dubito.metrics.objects import ObjectMetrics
    from dubito.models import GaussianYOLO

    predictor = dubito.wrap(GaussianYOLO("test_resnet", 1).eval(), samples=2, min_score=1e-6)
    whole, parts = ObjectMetrics(), [ObjectMetrics(), ObjectMetrics()]
    for seed in range(4):
        image, ids = discs(seed)
        pair = predictor.predict(image), Objects.from_ids(torch.from_numpy(ids.astype(int)))
        whole.update(*pair), parts[seed // 2].update(*pair)
    parts[0].merge(parts[1])
    assert parts[0].result() == pytest.approx(whole.result(), nan_ok=True)


def test_a_saved_state_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    with pytest.raises(Exception, match="Unsupported global"):
        unpacked(packed(Trap()))
    assert not (tmp_path / "sprung").exists()


def test_a_line_that_a_kill_cut_off_is_as_if_never_written(tmp_path):
    journal = Journal(tmp_path)
    journal.add(Entry("a", "a.png", False, [], finished=True))
    journal.add(Entry("b", "b.png", False, [], finished=True), rank=1)
    with journal.path.open("a") as file:
        file.write('{"name": "c", "sour')
    journal.read(), journal.rewrite()
    assert [json.loads(line)["name"] for line in journal.path.read_text().splitlines()] == ["a", "b"]
    assert list(tmp_path.iterdir()) == [journal.path]


def test_a_line_that_is_damaged_but_still_json_is_dropped(tmp_path):
    journal = Journal(tmp_path)
    for name, total in (("a", 0.25), ("b", 0.5)):
        journal.add(Entry(name, f"{name}.png", False, [], rows=[{"total": total}]))
    journal.path.write_bytes(journal.path.read_bytes().replace(b"0.25", b"9.25"))
    journal.read()
    assert journal.names() == ["b"] and journal.is_damaged


def test_each_process_has_a_snapshot_whose_values_are_checked_too(tmp_path):
    journal = Journal(tmp_path)
    for rank in (0, 2):
        journal.save({"loss": 0.25}, {"weights": torch.full([2], rank)}, rank)
    manifest = tmp_path / "dubito.json"
    manifest.write_text(manifest.read_text().replace("0.25", "9.25"))
    with pytest.raises(ValueError, match="checksum"):
        journal.load()
    journal.drop_snapshot()
    values, tensors = journal.load(*journal.saved_ranks())
    assert values == {"loss": 0.25} and tensors["weights"].tolist() == [2, 2]


def test_the_report_shows_the_worst_of_many_and_stays_small(run, tiny, photo):
    run(f"predict {photo('a.png')} {tiny} --out out")
    (results := ResultsFolder(Path("out"))).read()
    totals = np.random.default_rng(0).permutation(3000) + 10.0
    for number, total in enumerate(totals):
        Path(f"out/{number}.overlay.jpg").symlink_to("a.overlay.jpg")
        row = {"frame": 0, "total": total, "aleatoric": 0.0, "epistemic": 0.0}
        results.journal.add(Entry(str(number), f"{number}.png", False, [], rows=[row], finished=True))
    write_summary(results, "nats", "", [])
    page = Path("out/report.html").read_text()
    assert len(rows("out/summary.csv")) == 3001 and page.count("<figure") == 40
    assert all(f">{number}.png<" in page for number in totals.argsort()[-40:])
