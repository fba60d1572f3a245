"""Proposal-free instances (Rumberger et al., 2020): pixels of one object get the same embedding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.labels import IGNORE, OVERLAP
from dubito.models.light_fpn import LightFPN, resized_like
from dubito.nn import ConcreteDropout, class_nll, masked_mean, penalty

_CLASSES = 3


class EmbeddingFPN(LightFPN):
    """A ``LightFPN`` with concrete dropout in its decoder, for task ``instances`` with ``outputs="embeddings"``.

    It outputs logits of background, foreground and overlap, then the embedding. The pixel's coordinates are added to
    the first two values of the embedding, so that objects that look alike are told apart.

    Args:
        unit: How many pixels make one unit of the embedding; about a third of a small object's width.
        observations: The size of the training data, against which the dropout's penalty is weighed.
    """

    def __init__(
        self,
        encoder: str | Mapping[str, Any],
        dimensions: int = 3,
        unit: float = 4.0,
        observations: float = 10_000,
        width: int = 64,
        detail: int = 32,
        pretrained: bool = False,
    ) -> None:
        super().__init__(encoder, _CLASSES + dimensions, width, 0.0, pretrained, detail)
        self.config = {"encoder": self.config["encoder"], "dimensions": dimensions, "unit": unit}
        self.config |= {"observations": observations, "width": width, "detail": detail}
        for block in (self.blends[1], self.blends[2], self.blends[0][1]):  # type: ignore[index]
            block[0] = ConcreteDropout(block[0])  # type: ignore[index,operator]

    def decode(self, encoded: Sequence[Tensor], like: Tensor) -> Tensor:
        maps = self.classifier(self.blend(encoded)).float()
        rows, columns = ((torch.arange(maps.shape[n]) + 0.5) * like.shape[n] / maps.shape[n] for n in (2, 3))
        places = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).to(maps) / self.config["unit"]
        return resized_like(maps + F.pad(places, (0, 0, 0, 0, _CLASSES, maps.shape[1] - _CLASSES - 2)), like)

    def loss(self, output: Tensor, instances: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the number of images. ``instances`` are (B, H, W) ids, 0 for the background."""
        classes = torch.where(instances == OVERLAP, 2, instances.clamp(IGNORE, 1))
        of_classes = sum(map(masked_mean, class_nll(output[:, :_CLASSES], classes), classes))
        pairs = zip(output[:, _CLASSES:].movedim(1, -1), instances, strict=True)
        of_embeddings = sum(embedding_loss(each[ids > 0], ids[ids > 0], margin=1.25) for each, ids in pairs)
        total = 4 * of_classes + of_embeddings + len(output) * penalty(self) / self.config["observations"]
        return total, output.new_tensor(len(output))


def embedding_loss(embeddings: Tensor, ids: Tensor, margin: float) -> Tensor:
    """The discriminative loss of one image's (N, E) object pixels: each near its object's mean, and means far apart."""
    # The paper's pull towards zero is left out, since these embeddings start from the pixels' coordinates.
    _, members, sizes = ids.unique(return_inverse=True, return_counts=True)
    count = len(sizes)
    means = embeddings.new_zeros(count, embeddings.shape[1]).index_add(0, members, embeddings) / sizes[:, None]
    within = ((embeddings - means[members]).square().sum(1) / sizes[members]).sum() / max(count, 1)
    first, second = torch.triu_indices(count, count, 1, device=ids.device)
    gaps = ((means[first] - means[second]).square().sum(1) + 1e-12).sqrt()
    between = (2 * margin - gaps).clamp(min=0).square().sum() / max(len(gaps), 1)
    return within + between
