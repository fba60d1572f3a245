"""Objects: the true ones of an image, and those that a predictor finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubito.core.boxes import box_sides, coverage_of, frame_of, moved_patches
from dubito.core.crops import Crop
from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction, calibrated

SURE = 0.5
"""The confidence from which an object is drawn, counted in PDQ and given a place in an instance map."""


@dataclass(frozen=True, init=False)
class Objects:
    """The truth about one image of (H, W) ``size``.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in pixels.
        crops: Each one's mask at the size of its box, if there are masks. Give them, or (N, H, W) ``masks``.
        crowd: (N,) whether each is a region of many objects, in which nothing counts as right or wrong.
    """

    size: tuple[int, int]
    boxes: Tensor
    labels: Tensor
    crowd: Tensor
    crops: Sequence[Crop] | None

    def __init__(
        self,
        size: tuple[int, int],
        boxes: Tensor,
        labels: Tensor,
        crowd: Tensor,
        masks: Tensor | None = None,
        crops: Sequence[Crop] | None = None,
    ) -> None:
        if masks is not None:
            if len(masks) and masks.shape != (len(boxes), *size):
                raise DubitoError(
                    f"A target has masks of shape {tuple(masks.shape)}; give {(len(boxes), *size)}, one for each box."
                )
            crops = [Crop.of(mask) for mask in masks.cpu().numpy()]
        vars(self).update(size=size, boxes=boxes, labels=labels, crowd=crowd, crops=crops)

    @property
    def masks(self) -> Tensor | None:
        """(N, H, W) truth values, made when they are asked for."""
        if self.crops is None:
            return None
        return torch.from_numpy(np.array([crop.whole(self.size) for crop in self.crops], bool).reshape(-1, *self.size))

    @classmethod
    def from_ids(cls, instances: Tensor, label: int = 0) -> Self:
        """From an (H, W) map in which 0 is background and each other id one object."""
        from scipy.ndimage import find_objects

        ids = instances.cpu().numpy()
        ranks = np.searchsorted(np.unique(ids[ids > 0]), ids, side="right")
        windows = enumerate(find_objects(ranks), 1)
        crops = [Crop(rows.start, columns.start, ranks[rows, columns] == rank) for rank, (rows, columns) in windows]
        boxes, labels = torch.tensor([crop.box for crop in crops]).float(), torch.full([len(crops)], label)
        return cls((ids.shape[0], ids.shape[1]), boxes.reshape(-1, 4), labels, labels < 0, crops=crops)

    @classmethod
    def from_dict(cls, target: Mapping[str, Any], size: Sequence[int]) -> Self:
        """As torchvision's detectors take it: ``boxes``, ``labels``, and maybe ``masks`` and ``iscrowd``."""
        boxes, labels = _as_corners(target["boxes"]), torch.as_tensor(target.get("labels", ()))
        if _are_shares(boxes, size):
            raise DubitoError("A target's boxes all lie in the first pixel; give them in pixels, not in shares.")
        if labels.shape != boxes.shape[:1] or not (box_sides(boxes) >= 0).all():
            raise DubitoError(
                f"A target has {len(boxes)} boxes and {labels.numel()} labels; give a label for each box, and boxes "
                "as x1, y1, x2, y2 in pixels."
            )
        crowd = torch.as_tensor(target.get("iscrowd", [0] * len(boxes))).bool().cpu()
        masks = torch.as_tensor(target["masks"]).cpu() >= 0.5 if "masks" in target else None
        return cls((size[0], size[1]), boxes.cpu(), labels.long().cpu(), crowd, masks)


@dataclass(frozen=True, kw_only=True)
class ObjectPrediction(Prediction):
    """The N objects of a whole batch, image by image and the surest first. ``out[i]`` has those of one image.

    The three uncertainties are (N,) entropies over the classes and "no object", which is what a draw says of an
    object that it misses.

    Attributes:
        images: (N,) the image of each.
        boxes: (N, 4) x1, y1, x2, y2 in pixels of an image of ``image_size``.
        box_covariance: (N, 4, 4) between the draws, plus any that the model predicts, if it ``predicts_spread``. If
            not, a share of the box's sides is added: a usual one, or what ``calibrate`` learned.
        probs: (N, C) means over all draws. What they lack of 1 is the chance of no object.
        semantic: (N,) the top class's mean probability in the draws that found it.
        spatial: (N,) the mean IoU of those draws with their mean box, or their mean mask.
        count: (N,) the share of the draws that found it.
        mask_patches: (N, G, G) mean masks over those draws, stretched over (N, 4) ``mask_windows``.
        support: (N,) with an observer, once calibrated: its probability that the box's patches show that class.
        interval_stds: Half the width of ``box_interval``, in standard deviations.
    """

    batch_size: int
    image_size: tuple[int, int] = (1, 1)
    images: Tensor
    boxes: Tensor
    box_covariance: Tensor
    probs: Tensor
    semantic: Tensor
    spatial: Tensor
    count: Tensor
    mask_patches: Tensor | None = None
    mask_windows: Tensor | None = None
    support: Tensor | None = None
    interval_stds: float | None = None
    predicts_spread: bool = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.batch_size, self.probs.shape[1]])

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(1)

    @property
    def confidence(self) -> Tensor:
        """(N,) the score: the probability of an object of that class."""
        return self.probs.amax(1)

    @property
    def hybrid(self) -> Tensor:
        """(N,) the product of the three certainties (Morrison et al., 2019)."""
        return self.semantic * self.spatial * self.count

    @property
    def box_std(self) -> Tensor:
        """(N, 4) in pixels."""
        return self.box_covariance.diagonal(dim1=1, dim2=2).clamp(min=0).sqrt()

    @property
    def box_interval(self) -> tuple[Tensor, Tensor]:
        """(N, 4) ends that hold each coordinate of a rightly found object at the calibrated coverage."""
        reach = calibrated(self.interval_stds) * self.box_std
        return self.boxes - reach, self.boxes + reach

    @property
    def masks(self) -> Tensor:
        """(N, H, W) probabilities, made when they are asked for."""
        if self.mask_patches is None or self.mask_windows is None:
            raise DubitoError("There are no masks; they need task 'instances' and a model that gives them.")
        whole = (frame_of(self.image_size) * torch.tensor([0, 0, 1, 1])).expand(len(self.boxes), 4)
        return moved_patches(self.mask_patches, self.mask_windows, whole, self.image_size).clamp_(0, 1)

    def image_scores(self) -> dict[str, Tensor]:
        counts = self.images.bincount(minlength=self.batch_size).clamp(min=1)
        means = {
            name: values.new_zeros(self.batch_size).index_add_(0, self.images, values) / counts
            for name, values in self.scores().items()
        }
        return means if self.image_novelty is None else means | {"novelty": self.image_novelty}

    def with_novelty(self, for_images: Tensor, for_pixels: Tensor | None) -> Self:
        novelty = None if for_pixels is None else self.box_means(for_pixels[self.images, 0])
        return self.with_added(image_novelty=for_images, novelty=novelty)

    def box_means(self, maps: Tensor) -> Tensor:
        """(N,) the mean within each box of its own one of (N, h, w) ``maps`` over the image."""
        down, across = coverage_of(self.boxes / frame_of(self.image_size).to(self.boxes), maps.shape[1:])
        weights = down[:, :, None] * across[:, None] + 1e-12
        return (maps * weights).sum((1, 2)) / weights.sum((1, 2))

    def check_pixels(self) -> None:
        """Refuse boxes that the model gave as shares of the image."""
        if _are_shares(self.boxes[self.confidence >= SURE], self.image_size):
            raise DubitoError(
                "All of the detector's boxes lie in the image's first pixel; have it return boxes in pixels, not in "
                "shares of the image."
            )

    def mask_of(self, index: int) -> Tensor:
        """One object's (H, W) mask, without the memory that all of ``masks`` would take."""
        return self.only(slice(index, index + 1)).masks[0]

    def only(self, kept: Tensor | slice) -> Self:
        """The objects that these indices or truth values pick."""
        return self.map(lambda values: values[kept])

    def __getitem__(self, image: int) -> Self:
        image = range(self.batch_size)[image]
        one = self.only(self.images == image)
        novelty = None if self.image_novelty is None else self.image_novelty[image : image + 1]
        return replace(one, batch_size=1, images=one.images * 0, image_novelty=novelty)

    def resized(self, size: Sequence[int]) -> Self:
        scale = (frame_of(size) / frame_of(self.image_size)).to(self.boxes)
        return replace(
            self,
            image_size=(size[0], size[1]),
            boxes=self.boxes * scale,
            box_covariance=self.box_covariance * scale * scale[:, None],
            mask_windows=None if self.mask_windows is None else self.mask_windows * scale,
        )


def _as_corners(boxes: Any) -> Tensor:
    """torchvision's ``BoundingBoxes`` say which form they are in."""
    if hasattr(boxes, "canvas_size"):
        from torchvision.transforms.v2.functional import convert_bounding_box_format
        from torchvision.tv_tensors import BoundingBoxFormat

        boxes = convert_bounding_box_format(boxes, new_format=BoundingBoxFormat.XYXY).as_subclass(Tensor)
    return torch.as_tensor(boxes).float().reshape(-1, 4)


def _are_shares(boxes: Tensor, size: Sequence[int]) -> bool:
    return min(size) > 2 and bool(len(boxes)) and float(boxes.max()) <= 1.25 and bool((boxes % 1).any())
