"""How the outputs of a probe become a task's answers. All tensors are (N, K, *), and a missing target is NaN."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.records import record


class Link:
    def fitted(self, targets: Sequence[Tensor]) -> "Link":
        """With whatever it takes from the (K, *) targets of the training images."""
        return self

    def answers(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over the places, in about nats."""
        raise NotImplementedError

    def entropy(self, answers: Tensor) -> Tensor:
        """(N, 1, *) how unsure the answers are, or 0 where they cannot say."""
        return torch.zeros_like(answers[:, :1])


@record("softmax_link")
@dataclass(frozen=True)
class Softmax(Link):
    """Targets are the shares of exclusive classes. They sum to less than 1 where some pixels have no label."""

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets.nan_to_num())

    def entropy(self, answers: Tensor) -> Tensor:
        return -(answers * answers.clamp(min=1e-12).log()).sum(1, keepdim=True)


@record("sigmoid_link")
@dataclass(frozen=True)
class Sigmoid(Link):
    """Targets are the shares of labels that may overlap."""

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.nan_to_num(), targets.isfinite()) * outputs.shape[1]


@record("identity_link")
@dataclass(frozen=True)
class Identity(Link):
    """Targets are real values, which the probe learns in units of their ``spread`` about their ``centre``."""

    centre: Sequence[float] = ()
    spread: Sequence[float] = ()

    def fitted(self, targets: Sequence[Tensor]) -> "Identity":
        values = torch.cat([each.flatten(1)[:, :: 1 + each[0].numel() // 256] for each in targets], 1).double()
        spread = (values - (centre := values.nanmean(1))[:, None]).abs().nanmean(1)
        return Identity(centre.nan_to_num().tolist(), spread.where(spread > 0, 1).tolist())

    def answers(self, outputs: Tensor) -> Tensor:
        centre, spread = self._tensors(outputs)
        return outputs * spread + centre

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        centre, spread = self._tensors(outputs)
        gaps = (outputs - ((targets - centre) / spread).nan_to_num()) * targets.isfinite()
        return F.smooth_l1_loss(gaps, torch.zeros_like(gaps), beta=0.1)

    def _tensors(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.centre, self.spread]).view(2, -1, *[1] * (like.ndim - 2))
