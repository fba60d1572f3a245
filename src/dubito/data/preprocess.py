"""From an image as it was read to the tensor that a model takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.data.images import to_float

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """Resize, scale to 0..1 by the range of the image's type, then normalise.

    Attributes:
        size: The working (H, W), or None to keep each image's own.
        mean: One value for each channel; a single one means that the model takes grey images.
        crop: For classifiers: keep the aspect ratio and this share of the image about its centre.
        keep_aspect: For detectors: ``size`` is the length of the shorter side, and the limit of the longer.
    """

    size: Sequence[int] | None = None
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    crop: float | None = None
    interpolation: str = "bilinear"
    keep_aspect: bool = False

    def __post_init__(self) -> None:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise DubitoError(
                f"mean is {tuple(self.mean)} and std is {tuple(self.std)}; give three values of each for RGB "
                "or one for grey, on the 0..1 scale, with std above 0."
            )
        if self.size is not None and (len(self.size) != 2 or min(self.size) < 1):
            raise DubitoError(f"size is {tuple(self.size)}; give a positive (height, width).")

    def __call__(self, image: np.ndarray) -> Tensor:
        """The (1, channels, H, W) input for an HxWx3 RGB image."""
        return self.normalise(self.scaled(image))

    def scaled(self, image: np.ndarray) -> Tensor:
        """The (1, 3, H, W) image at the working size, in 0..1."""
        # Bytes resize several times as fast as floats.
        pixels = torch.from_numpy(np.array(image if image.dtype == np.uint8 else to_float(image), order="C"))
        pixels = self._resized(pixels.permute(2, 0, 1)[None])
        return pixels.contiguous().float().div_(255) if image.dtype == np.uint8 else pixels

    def normalise(self, images: Tensor) -> Tensor:
        """Model input from (B, 3, H, W) RGB in 0..1."""
        if len(self.mean) == 1:
            images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
        mean, std = images.new_tensor([self.mean, self.std])[:, :, None, None]
        return (images - mean).div_(std)

    def picture(self, image: Tensor) -> np.ndarray:
        """An HxWx3 uint8 picture of one (channels, H, W) model input."""
        pixels = image.detach().float()
        if len(image) == len(self.mean):
            mean, std = pixels.new_tensor([self.mean, self.std])[:, :, None, None]
            pixels = torch.addcmul(mean, pixels, std)
        low, high = pixels.aminmax()
        if low < -0.2 or high > 1.2:  # a loader normalised it in some other way
            pixels = (pixels - low) / (high - low).clamp(min=1e-9)
        planes = (pixels[:3] * 255).clamp_(0, 255).round_().byte().cpu().numpy()
        return cv2.merge(list(planes) if len(planes) == 3 else [planes[0]] * 3)

    def describe(self) -> str:
        size = "at their own size" if self.size is None else f"at {self.size[0]}x{self.size[1]}"
        size = f"of at most {size[3:]} either way up" if self.keep_aspect else size
        mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        return f"images {size}, mean {mean}, std {std}"

    def _resized(self, pixels: Tensor) -> Tensor:
        if self.size is None:
            return pixels
        (height, width), source = self.size, pixels.shape[2:]
        if self.keep_aspect:
            scale = min(height / min(source), width / max(source))
            height, width = (max(1, round(length * scale)) for length in source)
        target = (height, width)
        if self.crop:
            scale = max(int(height / self.crop) / source[0], int(width / self.crop) / source[1])
            target = (max(height, int(source[0] * scale + 1e-6)), max(width, int(source[1] * scale + 1e-6)))
        if source != target:
            pixels = F.interpolate(pixels, target, mode=self.interpolation, antialias=True)
        top, left = round((target[0] - height) / 2), round((target[1] - width) / 2)
        return pixels[:, :, top : top + height, left : left + width]
