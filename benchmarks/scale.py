"""The time and peak memory of whole commands, at a usual input and at ten times that.

Run it with ``python -m benchmarks.scale [CASE...]``. The cases of 100,000 files take several minutes each.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from dubito.data.render import render_drive
from dubito.data.video import VideoWriter

SMALL_MODEL = """
from dubito.models import SmallConvNet
build = lambda: SmallConvNet(10)
"""


def video(count: int) -> str:
    there = [frame.image for frame in render_drive(frames=30)]
    with VideoWriter("drive.mp4", 30) as writer:
        for number, image in enumerate(islice(cycle(there + there[::-1]), count)):
            writer.write(image, number / 30)
    return "predict drive.mp4 --out out"


def images(count: int) -> str:
    Path("data/images").mkdir(parents=True), Path("data/masks").mkdir()
    for number, frame in enumerate(islice(cycle(list(render_drive(frames=10))), count)):
        Image.fromarray(frame.image).save(f"data/images/{number}.jpg")
        Image.fromarray(frame.labels.astype(np.uint8)).save(f"data/masks/{number}.png")
    return "predict data/images --out out"


def labelled(count: int) -> str:
    images(count)
    return "evaluate --data data"


def draws(count: int) -> str:
    return f"{images(20)} --samples {count}"


def thumbnails(count: int, command: str = "predict in --no-maps --out out") -> str:
    Path("in").mkdir(), Path("net.py").write_text(SMALL_MODEL)
    rng = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32)).save(f"in/{number}.jpg")
    return f"{command} --model net.py:build"


CASES: dict[str, tuple[str, Callable[[int], str], int]] = {
    "frames": ("`predict`, frames of video", video, 130),
    "images": ("`predict`, images", images, 50),
    "draws": ("`predict` on 20 images, draws", draws, 30),
    "evaluate": ("`evaluate`, images", labelled, 20),
    "report": ("`predict`, 32x32 images", thumbnails, 10_000),
    "rank": ("`rank --top 500`, 32x32 images", lambda count: thumbnails(count, "rank in --top 500"), 10_000),
}


def measured(command: str) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "dubito", *command.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"dubito {command} failed")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    report = "".join(f"{path.stat().st_size / 1e6:.1f}" for path in Path().glob("out/report.html"))
    return f"{time.perf_counter() - start:.1f} | {megabytes:.0f} | {report}"


def main() -> None:
    print("| Command | Count | Seconds | Peak memory, MB | Report, MB |\n|---|---|---|---|---|")
    for title, prepare, usual in map(CASES.__getitem__, sys.argv[1:] or CASES):
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                print(f"| {title} | {count:,} | {measured(prepare(count))} |", flush=True)


if __name__ == "__main__":
    main()
