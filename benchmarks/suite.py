"""Every method and task, through Python, the command line and ONNX Runtime, in plain passes and beside a peer.

Run it with ``python -m benchmarks.suite [--tasks ...] [--methods ...] [--through ...] [--device cuda]``.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import torch
from PIL import Image
from torch import nn
from torch_uncertainty.methods import StochasticModel, deep_ensembles

import dubito
from benchmarks import untuned
from benchmarks.cases import warmed_up
from benchmarks.one_pass import laplace_torch
from benchmarks.speed import DRAWS, Logits, Method, baal, reduce, seconds
from dubito.data.render import render_drive

METHODS = {
    "dropout": {},
    "concrete": {"steps": 2},
    "ensemble": {"steps": 2},
    "bootstrap": {"steps": 2},
    "sgld": {"steps": 64},
    "swag": {"steps": 25},
    "bbb": {"steps": 2},
    "laplace": {"prior_precision": "evidence"},
    "distill": {"steps": 2},
    "tta": {},
}
INTERFACES = ("python", "peer", "command", "onnx")
_COMMAND_SECONDS, _FEWEST_FILES, _MOST_FILES = 2.0, 16, 100


@dataclass(frozen=True)
class Case:
    """``create`` is named after its task. ``classes`` is 0 for values and None for objects."""

    create: Callable[[], nn.Module]
    sizes: tuple[tuple[int, int], ...]
    classes: int | None
    multilabel: bool = False

    @property
    def name(self) -> str:
        return "multilabel" if self.multilabel else self.create.__name__

    def takes(self, method: str) -> bool:
        if self.multilabel:
            return method == "dropout"
        return self.classes is not None or method in ("dropout", "tta")

    def predictor(self, method: str, device: str) -> dubito.Predictor:
        torch.manual_seed(0)
        model = self.create().eval()
        if self.classes is None:  # a detector normalises its input itself, and boxes would fly apart
            warmed_up(model.backbone, model.transform(list(torch.randn(2, 3, *self.sizes[0])))[0].tensors)
        else:
            warmed_up(model)
        options = METHODS[method] | ({"multilabel": True} if self.multilabel else {})
        predictor = dubito.wrap(model.to(device), self.create.__name__, method, **options)
        if predictor.is_ready:
            return predictor
        images = torch.randn(20, 3, 64, 64)
        shape = (20,) if self.create is untuned.classification else (20, 64, 64)
        data = [(images, torch.randint(self.classes, shape) if self.classes else torch.rand(shape))]
        return predictor.fit(data, data, novelty=False)


CASES = {
    case.name: case
    for case in (
        Case(untuned.classification, ((160, 160), (600, 600)), 1000),
        Case(untuned.segmentation, ((128, 160), (512, 704)), 19),
        Case(untuned.segmentation, ((128, 160), (512, 704)), 19, multilabel=True),
        Case(untuned.regression, ((128, 160), (512, 704)), 0),
        Case(untuned.detection, ((384, 512),), None),
        Case(untuned.instances, ((384, 512),), None),
    )
}


def peer_of(predictor: dubito.Predictor) -> tuple[str, Method] | None:
    """The fastest library that has the method. Its weights are not fitted, which does not change its cost."""
    method, task, model = predictor.posterior.name, predictor.task.name, Logits(predictor.model)
    if not predictor.task.has_likelihood or method in ("distill", "tta") or (method, task) == ("laplace", "regression"):
        return None
    if method in ("dropout", "concrete"):
        return "baal", baal(model)
    if method == "laplace":
        return "laplace-torch", laplace_torch(predictor.model)
    count = predictor.samples
    members = (
        StochasticModel(model, DRAWS) if method == "bbb" else deep_ensembles(model, count, reset_model_parameters=False)
    )
    members.eval()
    return "torch-uncertainty", lambda images: reduce(members(images).chunk(count), images)


def through_command(predictor: dubito.Predictor, size: tuple[int, int], guess: float, folder: Path) -> list[float]:
    """Seconds for each further JPEG file, with decoding, overlay and maps; then those of the start and the report."""
    count = min(max(_FEWEST_FILES, round(_COMMAND_SECONDS / guess)), _MOST_FILES)
    (folder / "in").mkdir()
    picture = Image.fromarray(next(render_drive(frames=1, size=size)).image)
    for number in range(count):
        picture.rotate(number).save(folder / "in" / f"{number}.jpg")
    predictor.save(folder / "saved")
    options = [
        "--model",
        f"{untuned.__file__}:{predictor.task.name}",
        "--weights",
        folder / "saved",
        "--out",
        folder / "out",
    ]
    start = time.time()
    command = [sys.executable, "-m", "dubito", "predict", folder / "in", *options, "--device", str(predictor.device)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    whole = time.time() - start
    written = sorted(path.stat().st_mtime for path in (folder / "out").glob("*.npz"))[1:]
    each = (written[-1] - written[0]) / (len(written) - 1)
    return [each, whole - count * each]


def through_onnx(predictor: dubito.Predictor, size: tuple[int, int], folder: Path) -> Method:
    dubito.export(predictor, folder / "model.onnx", size=size)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for _ in range(2):  # it lays its memory out in these
        session.run(None, {"images": torch.randn(1, 3, *size).numpy()})
    return lambda images: session.run(None, {"images": images.cpu().numpy()})


def rows(case: Case, method: str, through: list[str], device: str) -> Iterator[list[str]]:
    predictor = case.predictor(method, device)
    for size in case.sizes:
        shape = (1, 3, *size)
        seconds(predictor, shape, device, 2)
        turns = [
            [seconds(each, shape, device) for each in (predictor.model, predictor)]
            for _ in range(7 if size == case.sizes[0] and case.classes is not None else 3)
        ]
        plain, ours = map(statistics.median, zip(*turns, strict=True))
        cells = dict.fromkeys(("peer", "command", "start", "onnx"), "")
        if "peer" in through and not case.multilabel and (peer := peer_of(predictor)):
            theirs = seconds(peer[1], shape, device, 3 if plain < 0.05 else 1)
            cells["peer"] = f"{theirs / plain:.1f} ({peer[0]})"
        with tempfile.TemporaryDirectory() as folder:
            if "command" in through:
                each, start = through_command(predictor, size, ours, Path(folder))
                cells |= {"command": f"{each / plain:.2f}", "start": f"{start:.1f}"}
            if "onnx" in through and predictor.task.has_likelihood:
                cells["onnx"] = f"{seconds(through_onnx(predictor, size, Path(folder)), shape, 'cpu', 3) / plain:.2f}"
        yield [
            case.name,
            method,
            "x".join(map(str, size)),
            f"{plain * 1e3:.0f}",
            f"{ours / plain:.2f}",
            *cells.values(),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in (("tasks", CASES), ("methods", METHODS), ("through", INTERFACES)):
        parser.add_argument(f"--{option}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print("| Task | Method | Input | Plain pass, ms | Python | Fastest peer | Command | Its start, s | ONNX |")
    print("|---" * 9 + "|")
    for case in map(CASES.__getitem__, arguments.tasks):
        for method in filter(case.takes, arguments.methods):
            for row in rows(case, method, arguments.through, arguments.device):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
