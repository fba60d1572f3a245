"""What ``street`` costs with its observer and without. Run it with ``python -m benchmarks.observer``."""

import statistics
import time
from collections.abc import Callable

import torch

import dubito
from dubito.data.render import render_drive

FRAMES = 48


def seconds(work: Callable[[], object], runs: int = 9) -> float:
    times = []
    for _ in range(1 + runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    frames, street = [each.image for each in render_drive(frames=FRAMES)], dubito.load("street", observer=True)
    images = street.prepare(frames[0])
    plain = seconds(torch.inference_mode()(lambda: street.model(images)))
    print(
        f"A plain pass takes {plain * 1e3:.0f} ms.\n\n| Plain passes | An image | A frame of a stream |\n|---|---|---|"
    )
    forms = {"One pass": street.with_observer(False), "Observer": street}
    for name, form in (
        forms | {"Observer, bfloat16": dubito.load("street", observer=True, precision="bfloat16")}
    ).items():
        times = [time.perf_counter() for _ in form.stream(frames, fps=30)]
        frame = (times[-1] - times[7]) / (FRAMES - 8)
        print(f"| {name} | {seconds(lambda form=form: form(images)) / plain:.1f} | {frame / plain:.1f} |", flush=True)


if __name__ == "__main__":
    main()
