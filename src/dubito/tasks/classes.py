"""Classes for each image or for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.maps import Maps
from dubito.core.summary import ClassSummary
from dubito.tasks.outputs import pick_tensor

_PROBS_SLACK = 0.02
USUAL_VOID = 255


@dataclass(frozen=True)
class ClassTask:
    """A single channel is the second of two classes, under a sigmoid.

    Attributes:
        outputs: ``"logits"`` (log probabilities too) or ``"probs"``. It is never guessed from the values.
        output_key: The key or position of the output, where the model returns several.
        ignore_index: The label of pixels or images that have none.
    """

    outputs: str = "logits"
    output_key: str | int | None = None
    ignore_index: int = USUAL_VOID

    def __post_init__(self) -> None:
        if self.outputs not in ("logits", "probs"):
            raise DubitoError(f"outputs is {self.outputs!r}; for classes, use 'logits' or 'probs'.")

    def decode(self, selected: Maps) -> Maps:
        binary = selected.shape[2] == 1
        if self.outputs == "logits":
            logits = selected.values
            return replace(selected, values=torch.cat([torch.zeros_like(logits), logits], 2)) if binary else selected
        probs = selected.whole()
        probs = torch.cat([1 - probs, probs], 2) if binary else probs
        if probs.min() < -_PROBS_SLACK or (probs.sum(2) - 1).abs().max() > _PROBS_SLACK:
            raise DubitoError(
                "outputs is 'probs', but the model's outputs are not probabilities that sum to 1; try outputs='logits'."
            )
        return Maps(probs.clamp(min=0).log_())

    def summary(self, decoded: Maps, variance: bool) -> ClassSummary:
        return ClassSummary(decoded.shape[1:], decoded.like(), variance)

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """(B, *) ids, with IGNORE where there is none."""
        given = given.squeeze(1) if given.ndim == len(shape) else given
        ids, classes = given.long(), shape[1]
        if given.is_floating_point() and not given.equal(ids.to(given.dtype)):
            raise DubitoError("The targets hold fractions; give class ids, and do not rescale or blend masks.")
        # With more than 255 classes, the default is one of them.
        if self.ignore_index != USUAL_VOID or classes <= USUAL_VOID:
            ids = ids.masked_fill(ids == self.ignore_index, IGNORE)
        lowest, highest = map(int, ids.aminmax())
        if lowest < IGNORE or highest >= classes:
            raise DubitoError(
                f"The targets hold id {highest if highest >= classes else lowest}, but the model's classes are 0 to "
                f"{classes - 1}; if it marks what is unlabelled, give it as ignore_index."
            )
        return ids

    def each_draw(self, decoded: Maps) -> Tensor:
        return decoded.whole().softmax(2)


class Classification(ClassTask):
    name: ClassVar[str] = "classification"

    def select(self, output: object, images: Tensor) -> Tensor:
        wanted = "classification needs (B, C); for a map of classes, use task 'segmentation'"
        scores = pick_tensor(output, self.output_key, len(images), lambda t: t.shape[2:].numel() == 1, wanted)
        return scores.reshape(len(images), -1)

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        return False


class Segmentation(ClassTask):
    name: ClassVar[str] = "segmentation"

    def select(self, output: object, images: Tensor) -> Tensor:
        if images.ndim not in (4, 5):
            raise DubitoError(
                f"The input has shape {tuple(images.shape)}; give a batch, (B, C, H, W), as from image[None]."
            )

        def fits(tensor: Tensor) -> bool:
            return images.ndim - tensor.ndim in (0, 1)

        wanted = "segmentation needs (B, C, H, W); for one label an image, use task 'classification'"
        scores = pick_tensor(output, self.output_key, len(images), fits, wanted)
        return scores if scores.ndim == images.ndim else scores.unsqueeze(1)

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        return True
