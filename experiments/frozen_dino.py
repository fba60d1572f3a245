"""Decoders on a frozen DINOv2-small, whose features are computed once and kept in ``runs/``.

A decoder's input is a blank image filled with the number of its features, so the rest of dubito works as usual.
"""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from dubito.data.preprocess import Preprocess
from dubito.models import LightFPN
from experiments.common import split_of

ENCODER, SIZE = "hf:facebook/dinov2-small", (238, 322)
_FEATURES: list[tuple[Tensor, bool]] = []


class Decoder(nn.Module):
    def __init__(self, architecture: Callable[..., LightFPN], outputs: int, seed: int = 0, **options: object) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.net = architecture(ENCODER, outputs, **options)
        self.net.encoder, self.config = nn.Identity(), self.net.config

    def forward(self, numbers: Tensor) -> object:
        picked = (_FEATURES[round(float(number))] for number in numbers[:, 0, 0, 0])
        maps = torch.stack([each.flip(1) if is_mirrored else each for each, is_mirrored in picked]).float()
        return self.net.decode(maps.permute(0, 3, 1, 2).chunk(4, 1), numbers)


@cache
def _features(dataset: str, name: str, most: int | None) -> Tensor:
    if not (path := Path(f"runs/dinov2-{dataset}-{name}.safetensors")).exists():
        net, prepare = LightFPN(ENCODER, 1, pretrained=True).eval(), Preprocess(SIZE)
        with torch.no_grad():
            maps = [torch.cat(net.encode(prepare(each.image)), 1).half() for each in split_of(dataset, name, most)]
        path.parent.mkdir(exist_ok=True)
        save_file({"maps": torch.cat(maps).permute(0, 2, 3, 1).contiguous()}, path)
    return load_file(path)["maps"]


def examples(
    dataset: str, name: str, kinds: Sequence[str], size: tuple[int, int], most: int | None = None, mirror: bool = False
) -> list[tuple[Tensor, object]]:
    """Inputs and targets at ``size``. ``kinds`` are some of labels and depth; several come as a dict."""
    splits = {kind: split_of(dataset, name, most, depth_scale=1000 if kind == "depth" else None) for kind in kinds}
    found = []
    for index, maps in enumerate(_features(dataset, name, most)):
        targets = {kind: _resized(split.target_of(split.records[index]), size) for kind, split in splits.items()}
        for is_mirrored in (False, True)[: 1 + mirror]:
            _FEATURES.append((maps, is_mirrored))
            sided = {kind: each.flip(-1) if is_mirrored else each for kind, each in targets.items()}
            number = torch.tensor(len(_FEATURES) - 1.0).expand(1, *size)
            found.append((number, sided if len(kinds) > 1 else sided[kinds[0]]))
    return found


def batches(items: Sequence[tuple[Tensor, Tensor]], size: int = 4) -> list[tuple[Tensor, ...]]:
    return [tuple(map(torch.stack, zip(*items[at : at + size], strict=True))) for at in range(0, len(items), size)]


def _resized(target: np.ndarray, size: tuple[int, int]) -> Tensor:
    values = torch.from_numpy(target)
    return F.interpolate(values[None, None].float(), size, mode="nearest-exact")[0, 0].to(values.dtype)
