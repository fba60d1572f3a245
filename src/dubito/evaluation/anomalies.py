"""How well novelty finds what masks mark as unknown, beside the plain model's own doubt."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dubito.core.batches import Batch, batches_of
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.maps import resized
from dubito.metrics import ScoreHistogram
from dubito.predictor.predictor import Predictor
from dubito.tasks.classes import USUAL_VOID


class _Scores:
    """Pixels are pooled over all images, at the size of their masks."""

    def __init__(self) -> None:
        self._pixels, self._images, self._has_maps = ScoreHistogram(), ScoreHistogram(), False

    def add(self, of_pixels: Tensor | None, of_images: Tensor, marks: Tensor) -> None:
        self._images.update(of_images.cpu(), (marks == 1).reshape(len(marks), -1).any(1).long())
        if of_pixels is not None and marks.ndim > 1:
            self._has_maps = True
            self._pixels.update(resized(of_pixels.cpu(), marks.shape[1:]).amax(1), marks)

    def result(self) -> dict[str, float]:
        of_images = {f"image_{name}": value for name, value in self._images.detection().items()}
        return (self._pixels.detection() if self._has_maps else {}) | of_images


def evaluate_anomalies(predictor: Predictor, loader: Iterable[Any], seed: int) -> dict[str, Any]:
    if not predictor.gives_novelty:
        raise DubitoError("There is no novelty score to judge yet; call fit on the training images, or run dubito fit.")
    ours, plain, baseline, flags, marked = _Scores(), _Scores(), predictor.plain(), list[bool](), False
    for batch in batches_of(loader):
        out, theirs, marks = predictor(batch.images, seed=seed), baseline(batch.images), _marks(batch)
        ours.add(_channels(out.novelty, out.map_size), out.image_novelty, marks)
        doubt = getattr(theirs, "variation_ratio", theirs.total)
        plain.add(_channels(doubt, theirs.map_size), theirs.with_added(total=doubt).image_scores()["total"], marks)
        flags, marked = flags + out.unfamiliar.tolist(), marked or bool((marks == 1).any())
    if not marked:
        raise DubitoError(
            "No target marks an anomaly; give masks with 1 for it, 0 for the normal and 255 to ignore. If 255 is the "
            "anomaly, pass (masks > 0)."
        )
    return ours.result() | {"unfamiliar": sum(flags) / len(flags), "images": len(flags), "plain": plain.result()}


def _marks(batch: Batch) -> Tensor:
    """(B, *) with 1, 0 or IGNORE."""
    given = batch.labels().cpu()
    given = given.squeeze(1) if given.ndim in (2, batch.images.ndim) else given
    marks = given.long().masked_fill(given.long() == USUAL_VOID, IGNORE)
    if given.ndim not in (1, batch.images.ndim - 1) or len(given) != len(batch.images):
        raise DubitoError(f"The targets have shape {tuple(given.shape)}; give a mask, or 0 or 1, for each image.")
    if (strays := given[(marks > 1) | (marks < IGNORE) | (given != given.long())]).numel():
        raise DubitoError(f"The targets hold {float(strays[0]):g}; give 1 for an anomaly, 0 for the normal, or 255.")
    return marks


def _channels(scores: Tensor, map_size: torch.Size | tuple[int, ...]) -> Tensor | None:
    return scores.reshape(len(scores), -1, *map_size) if map_size else None


def anomaly_verdict(result: dict[str, Any]) -> list[str]:
    lines, plain = [], result["plain"]
    for prefix, what in (("", "pixels"), ("image_", "images")):
        precision, rate = f"{prefix}ap", f"{prefix}fpr95"
        if result.get(rate) is not None:
            lines.append(
                f"Novelty finds anomalous {what} with an average precision of {result[precision]:.1%}, against "
                f"{plain[precision]:.1%} for the plain model's doubt. To catch 95% of them it flags {result[rate]:.1%} "
                f"of the normal ones (FPR95), against {plain[rate]:.1%}."
            )
    return [*lines, f"{result['unfamiliar']:.0%} of the {result['images']:,} images are flagged as unfamiliar."]
