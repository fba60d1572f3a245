"""One network for classes, instances and depth (Kendall, Gal and Cipolla, 2018)."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.models.light_fpn import LightFPN, conv_block, resized_like

HEADS = ("logits", "offsets", "inverse_depth")
_OFFSET_UNIT = 8  # pixels; the head predicts in this unit, so that its weights stay of the usual size


class MultiTaskFPN(LightFPN):
    """A ``LightFPN`` whose output is a dict of its ``heads``, each a small branch with dropout of its own.

    ``logits`` are (B, C, H, W); ``offsets`` (B, 2, H, W) lead from a pixel to its instance's centroid, as (x, y) in
    pixels; ``inverse_depth`` is (B, 1, H, W) in 1 / metres.
    """

    def __init__(
        self,
        encoder: str | Mapping[str, Any],
        num_classes: int,
        heads: Sequence[str] = HEADS,
        width: int = 64,
        rate: float = 0.25,
        pretrained: bool = False,
        detail: int = 0,
    ) -> None:
        if not heads or not set(heads) <= set(HEADS):
            raise DubitoError(f"heads is {heads!r}; give a list from {', '.join(HEADS)}.")
        super().__init__(encoder, num_classes, width, rate, pretrained, detail)
        self.config["heads"], width = list(heads), detail or width
        outputs = dict(zip(HEADS, (num_classes, 2, 1), strict=True))
        self.branches = nn.ModuleDict({name: conv_block(width, width, 1) for name in heads})
        self.classifier = nn.ModuleDict({name: nn.Conv2d(width, outputs[name], 1) for name in heads})  # type: ignore[assignment]

    def decode(self, encoded: Sequence[Tensor], like: Tensor) -> dict[str, Tensor]:
        features, outputs = self.blend(encoded), {}
        for name, layer in self.classifier.named_children():
            maps = layer(self.dropout(self.branches[name](features)))
            outputs[name] = resized_like(maps * _OFFSET_UNIT if name == "offsets" else maps, like)
        return outputs
