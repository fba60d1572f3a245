"""What the observer itself makes of an image: the probe's answers, and distances from the banks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.evidence import Observation
from dubito.core.levels import Levels
from dubito.core.links import Link
from dubito.core.maps import pooled
from dubito.core.records import record
from dubito.signals.density import Density, narrowed
from dubito.signals.observer.bank import Bank, directions
from dubito.signals.observer.encoder import Encoder, Features
from dubito.signals.observer.probe import Probe
from dubito.signals.observer.slices import Slicing

PICTURE_WIDTH, _WORST_SHARE = 384, 0.01
# Chosen on the validation images of SegmentMeIfYouCan.
_ENTROPY_WEIGHT, _LIKENESS_TEMPERATURE = 0.6, 0.1


@record("scale")
@dataclass(frozen=True)
class Scale:
    """The usual ``centre`` and ``spread`` of some (..., K) statistics on familiar images."""

    centre: Tensor
    spread: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Scale":
        centre = values.mean(0)
        return cls(centre, values.std(0, correction=0).maximum(0.02 * centre.abs() + 5e-3))

    def __call__(self, values: Tensor) -> Tensor:
        return (values - self.centre.to(values)) / self.spread.to(values)


@record("banks")
@dataclass(frozen=True)
class Banks:
    """Whole pictures get a Mahalanobis distance: a new style shows in directions that hardly vary in training."""

    of_patches: Bank
    of_pictures: Density

    def statistics(self, distances: Tensor, whole: Tensor, count: int) -> Tensor:
        """(B, 3) for inputs of ``count`` pictures each: the mean of the patches' ``distances``, that of the worst of
        them, which shows a small thing, and the distance of the ``whole`` picture."""
        distances = distances.reshape(len(whole) // count, -1)
        worst = distances.topk(max(1, round(_WORST_SHARE * distances.shape[1]))).values
        of_pictures = self.of_pictures.distances(narrowed(whole.float(), PICTURE_WIDTH)).sqrt().view(-1, count)
        return torch.stack([each.mean(1) for each in (distances, worst, of_pictures)], 1)


@record("teacher")
@dataclass(frozen=True)
class Teacher:
    """A task that has no ``link`` gets no ``probe``, and so only novelty.

    Attributes:
        gives_maps: Whether the probe answers for each place, or else for the whole image.
        patch_scale: Of a patch's distance and the probe's entropy there.
        image_scale: Of ``Banks.statistics``.
    """

    encoder: Encoder
    levels: Levels
    link: Link | None
    probe: Probe | None
    gives_maps: bool
    banks: Banks
    patch_scale: Scale
    image_scale: Scale

    def __call__(self, images: Tensor, bfloat16: bool = False) -> Observation:
        slicing = Slicing(images.shape[2:])
        return self.of_features(self.encoder(self.levels.rgb(slicing.cut(images)), bfloat16), slicing)

    def of_features(self, features: Features, slicing: Slicing) -> Observation:
        answers, doubts = self.answers_and_doubts(features, slicing)
        statistics = self.banks.statistics(doubts[..., 0], features.whole, slicing.count)
        distance, entropy = self.patch_scale(doubts).unbind(-1)
        # Patches that are alike share their scores, so that an object stands out whole.
        rows, scores = directions(features.deepest).flatten(1, 2), (distance + _ENTROPY_WEIGHT * entropy).flatten(1)
        scores = (rows @ rows.mT / _LIKENESS_TEMPERATURE).softmax(-1) @ scores[..., None]
        novelty = slicing.joined(scores.view(len(distance), 1, *distance.shape[1:]))
        return Observation(answers, novelty, self.image_scale(statistics).amax(1))

    def answers_and_doubts(self, features: Features, slicing: Slicing) -> tuple[Tensor | None, Tensor]:
        """The doubts are (N, h, w, 2): each patch's distance, and the probe's entropy."""
        distances = self.banks.of_patches.distances(features.deepest)
        answers, entropy = None, torch.zeros_like(distances)
        if self.probe and self.link and self.gives_maps:
            answers = self.link.answers(self.probe(features.patches.float()))
            answers, entropy = slicing.joined(answers), pooled(self.link.entropy(answers), self.probe.cells)[:, 0]
        elif self.probe and self.link:
            answers = self.link.answers(self.probe(as_patch(features.whole, slicing.count)))[..., 0, 0]
        return answers, torch.stack([distances, entropy], -1)


def as_patch(whole: Tensor, count: int) -> Tensor:
    """(B, 1, 1, G): the features of each input as a whole, from those of its ``count`` pictures."""
    return whole.float().unflatten(0, (-1, count)).mean(1)[:, None, None]
