"""The encoders and the decoder of a neural process. Any axes before (N, ·) are batch axes."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_STD = 0.1
_HEADS = 8


def mlp(inputs: int, width: int, outputs: int, depth: int) -> nn.Sequential:
    linears = [nn.Linear(*sizes) for sizes in pairwise([inputs, *[width] * (depth - 1), outputs])]
    return nn.Sequential(*[each for linear in linears for each in (linear, nn.ReLU(inplace=True))][:-1])


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.output, self.norms = nn.Linear(width, width), nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        projected = [layer(each) for layer, each in zip(self.projections, (queries, keys, values), strict=True)]
        heads = (each.unflatten(-1, (_HEADS, -1)).transpose(-2, -3) for each in projected)
        mixed = self.norms[0](projected[0] + F.scaled_dot_product_attention(*heads).transpose(-2, -3).flatten(-2))
        return self.norms[1](mixed + self.output(mixed).relu())


class SetEncoder(nn.Module):
    """Encodes the context as one (..., 1, outputs) code, or with ``by_place`` as a code for each target point."""

    def __init__(
        self, x_size: int, y_size: int, width: int, outputs: int, attentive: bool, by_place: bool = False
    ) -> None:
        super().__init__()
        self.points = mlp(x_size + y_size, width, width, 2 if attentive else 4)
        self.among = Attention(width) if attentive else None
        self.places = mlp(x_size, width, width, 2) if by_place else None
        self.after = Attention(width) if by_place else mlp(width, width, outputs, 2)

    def forward(self, x: Tensor, y: Tensor, places: Tensor) -> Tensor:
        codes = self.points(torch.cat([x.expand(*y.shape[:-1], -1), y], -1))
        codes = self.among(*[codes.relu()] * 3) if self.among else codes
        if self.places is None:
            return self.after(codes.mean(-2, keepdim=True))
        queries, keys = (self.places(each).expand(*y.shape[:-2], -1, -1) for each in (places, x))
        return self.after(queries, keys, codes)


class Decoder(nn.Module):
    """Its first layer is a sum over its inputs, so a code that all places share is multiplied once."""

    def __init__(self, x_size: int, y_size: int, width: int, adapts: bool) -> None:
        super().__init__()
        self.from_places = nn.Linear(x_size, width)
        self.from_codes = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.adaptation = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2 * adapts))
        self.rest = mlp(width, width, 2 * y_size, 2)

    def forward(self, places: Tensor, codes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation. ``codes`` are the context's two, and then those of any bootstrap."""
        layers = zip([*self.from_codes, *self.adaptation], codes, strict=False)
        hidden = sum((layer(code) for layer, code in layers), self.from_places(places))
        mean, spread = self.rest(hidden.relu()).chunk(2, -1)
        return mean, floored(F.softplus(spread))


def floored(spread: Tensor) -> Tensor:
    return LEAST_STD + (1 - LEAST_STD) * spread
