"""Commands never harm an input, nor earlier results before they can replace them, and get past damaged progress."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cli import driver
from cli.test_predict import frame_times, rows, write_video
from cli.test_scale import files
from PIL import Image

from dubito.cli import app
from dubito.core.files import locked, resume_folder
from dubito.evaluation.comparison import Comparison
from dubito.jobs.predict import PredictJob
from dubito.jobs.rank import RankJob


@pytest.fixture
def data(run, photo):
    for seed in range(3):
        photo(f"data/images/{seed}.png", seed)
        Path("data/masks").mkdir(exist_ok=True)
        Image.fromarray(np.eye(30, 41, dtype=np.uint8)).save(f"data/masks/{seed}.png")


def stop_at(patch, owner, name, call, error=KeyboardInterrupt):
    """Gives the list of calls that went through."""
    calls, original = [], getattr(owner, name)

    def counted(*arguments):
        if len(calls) + 1 == call:
            raise error
        return calls.append(original(*arguments))

    patch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(
    "command",
    [
        "predict clips/a.mp4 --out link",
        "predict clips/a.mp4 --out new/../clips",
        "predict . --out clips",
        "rank data/images --out data/images/0.png",
        "rank clips --labelled data/images --out data/images/0.png",
        "rank clips --out net.py",
        "evaluate --data data --json net.pt",
        "evaluate --data data --report data/masks/1.png",
        "evaluate --data data --json data/notes.json",
        "shift --data data --kind noise --out plots",
    ],
)
def test_no_output_replaces_an_input(run, tiny, data, command):
    Path("clips").mkdir(), Path("link").symlink_to("clips"), write_video("clips/a.mp4", [0, 0.1])
    write_video("a.mp4", [0, 0.1])
    Path("plots").mkdir(), Path("plots/noise").symlink_to("../data/masks"), Path("data/notes.json").write_text("{}")
    before = files(".")
    assert "would replace the input" in run(f"{command} {tiny} --overwrite", status=1)
    assert files(".") == before


def test_an_evaluation_among_the_data_is_replaced_when_asked(run, tiny, data, monkeypatch):
    monkeypatch.setattr(Comparison, "figures", lambda self: [])
    for _ in range(2):
        run(f"evaluate --data data {tiny} --json data/metrics.json --overwrite")
    assert "two different files" in run(f"evaluate --data data {tiny} --json m.json --report M.JSON", status=1)


def test_chosen_frames_replace_neither_an_input_nor_each_other(run, tiny, photo):
    photo("new/1.png"), photo("done/1.png", 1), photo("other/1.png", 2)
    before = files(".")
    run(f"rank new {tiny} --labelled done --frames done --overwrite")
    run(f"rank new other {tiny} --frames other --overwrite")
    assert files(".").items() > before.items()
    assert before["new/1.png"] == Path("done/1~2.png").read_bytes() == Path("other/1~2.png").read_bytes()


@pytest.mark.parametrize("names", [("A", "a"), ("caf\u00e9", "cafe\u0301")])
def test_names_that_some_disks_take_for_one_stay_apart_across_runs(run, tiny, photo, names):
    photo(f"first/{names[0]}.png"), photo(f"second/{names[1]}.png", 1)
    for folder in ("first", "second", "second"):
        run(f"predict {folder} {tiny} --out out")
    assert {path.stem for path in Path("out").glob("*.npz")} == {names[0], f"{names[1]}~2"} and len(rows()) == 2


def test_a_file_that_is_given_by_two_folders_counts_once(run, tiny, photo):
    photo("in/sub/a.png")
    run(f"predict in/sub {tiny} --out out"), run(f"predict in {tiny} --out out")
    assert len(rows()) == 1


@pytest.mark.parametrize(
    "wrong",
    ["--smooth nonsense", "--task classification", "--class-names a,b", "--method laplace", "--where nowhere"],
)
def test_a_wrong_option_leaves_the_earlier_results_whole(run, tiny, photo, wrong):
    photo("in/a.png")
    run(f"predict in {tiny} --out out")
    before = files("out")
    assert run(f"predict in {tiny} --out out --overwrite {wrong}", status=1).count("\n") == 1
    assert files("out") == before


@pytest.mark.parametrize(
    "command",
    [
        "predict data/images --out net.pt/out",
        "rank data/images --out net.pt/r.csv",
        "rank data/images --frames net.pt/frames",
        "evaluate --data data --json m.json --report net.pt/r.html",
        "evaluate --data data --smooth nonsense",
        "shift --data data --out net.pt/out",
    ],
)
def test_places_and_options_are_checked_before_the_model_is_loaded(run, tiny, data, command):
    before = sorted(Path().rglob("*"))
    assert "nowhere" not in run(f"{command} --model nowhere", status=1)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("command", "busy"),
    [
        ("predict data/images --out out", Path("out")),
        ("demo --out out", Path("out")),
        ("shift --data data --out out", Path("out")),
        ("rank data/images --frames out", Path("out")),
        ("rank data/images --out r.csv", resume_folder(Path("r.csv"))),
        ("evaluate --data data --json m.json", resume_folder(Path("m.json"))),
    ],
)
def test_a_second_run_is_refused(run, data, command, busy):
    with locked(busy):
        assert run(command, status=1).startswith("Error: Another run is writing to")


def test_an_input_that_turns_unreadable_loses_its_old_results(run, tiny, photo):
    photo("in/a.png"), photo("in/b.png", 1), write_video("in/c.mp4", [0, 0.1])
    run(f"predict in {tiny} --out out")
    Path("in/a.png").write_text("gone"), Path("in/c.mp4").write_text("gone")
    run(f"predict in {tiny} --out out --overwrite --no-maps", status=1)
    assert {path.name for path in Path("out").glob("[!.]*")} == {"b.overlay.jpg", "report.html", "summary.csv"}
    Path("in/b.png").write_text("gone")
    run(f"predict in {tiny} --out out --overwrite", status=1)
    assert not list(Path("out").glob("[!.]*"))


@pytest.mark.parametrize("record", [".dubito-journal.jsonl", ".dubito-settings.json"])
@pytest.mark.parametrize("damage", [bytes(50) + b"\n", b"[]\n"])
def test_a_damaged_record_is_named_and_overwrite_gets_past_it(run, tiny, photo, record, damage):
    photo("in/a.png")
    run(f"predict in {tiny} --out in")
    before = files("in")
    Path("in", record).write_bytes(damage)
    assert "is damaged; add --overwrite" in run(f"predict in {tiny} --out in", status=1)
    run(f"predict in {tiny} --out in --overwrite")
    assert files("in") == before


@pytest.mark.parametrize("change", ["nothing", "damage", "weights", "wrong option"])
@pytest.mark.parametrize(
    ("command", "work"),
    [("rank data/images --out r", (RankJob, "do_image")), ("evaluate --data data --json r", (Comparison, "add_all"))],
)
def test_progress_is_used_only_while_it_holds(run, tiny, data, monkeypatch, command, work, change):
    for (module, name), value in driver.SHORT.items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(Comparison, "figures", lambda self: [])
    with monkeypatch.context() as patch:
        stop_at(patch, *work, 3)
        run(f"{command} {tiny}", status=130)
    if change == "damage":
        path = max(Path().glob(".r.*/*/*"), key=lambda each: each.stat().st_size)
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 3] + bytes(len(content) // 3) + content[len(content) * 2 // 3 :])
    elif change == "weights":
        torch.save({name: each * 2 for name, each in torch.load("net.pt").items()}, "net.pt")
    elif change == "wrong option":
        run(f"{command} {tiny} --class-names a,b", status=1)
    calls = stop_at(monkeypatch, *work, None)
    run(f"{command} {tiny}")
    assert len(calls) == (3 if change in ("damage", "weights") else 1)
    assert not list(Path().glob(".r.*"))


def test_the_frames_of_a_damaged_video_are_counted(run, tiny, capsys):
    write_video("drive.mp4", np.arange(12) / 10)
    Path("drive.mp4").write_bytes(Path("drive.mp4").read_bytes()[:-3000])
    assert app(f"predict drive.mp4 {tiny} --out out --smooth none".split(), standalone_mode=False) == 1
    assert f"Finished 0 of 1, and {len(rows())} frames of 1 unfinished video." in capsys.readouterr().out


@pytest.mark.parametrize("place", ["build", "painting"])
def test_a_lack_of_memory_is_called_that(run, tiny, photo, monkeypatch, place):
    Path("big.py").write_text("import torch\ndef build(): raise torch.OutOfMemoryError('CUDA out of memory.')")
    stop_at(monkeypatch, PredictJob, "_row", 1, RuntimeError("MPS backend out of memory (allocated: 9 GB)"))
    message = run(f"predict {photo('a.png')} {'--model big.py:build' if place == 'build' else tiny}", status=1)
    assert message.startswith("Error: Ran out of memory") and message.count("\n") == 1


def test_a_damaged_part_of_a_video_is_done_again(run, tiny, monkeypatch):
    monkeypatch.setattr(driver.job, "PART_FRAMES", 2)
    write_video("drive.mp4", np.arange(6) / 10)
    with monkeypatch.context() as patch:
        stop_at(patch, PredictJob, "do_part", 3)
        run(f"predict drive.mp4 {tiny} --out out --smooth none", status=130)
    part = next(Path("out").glob(".*/000000.mp4"))
    part.write_bytes(part.read_bytes()[:-20])
    calls = stop_at(monkeypatch, PredictJob, "do_part", None)
    run(f"predict drive.mp4 {tiny} --out out --smooth none")
    assert len(calls) == 2 and len(frame_times("out/drive.mp4")) == len(rows()) == 6


@pytest.mark.parametrize("command", ["predict a.mp4 --smooth none", "predict data/images", "rank data/images"])
def test_a_full_disk_ends_the_run_in_one_line(run, tiny, data, command):
    resource = pytest.importorskip("resource")
    write_video("a.mp4", np.arange(9) / 10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        message = run(f"{command} {tiny}", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.count("\n") == 1 and "free space" in message
    run(f"{command} {tiny}")
