"""From an image as it was read to the tensor that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.limits import check_size
from dubito.core.maps import resized
from dubito.core.opencv import cv2
from dubito.data.images import to_float
from dubito.data.ranges import PixelRange

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Preprocess:
    """Resize, scale to 0..1 by the range of the image's type, then normalise.

    Attributes:
        size: The working (H, W), or three lengths for volumes, or None to keep each image's own.
        mean: One value for each channel; a single one means that the model takes grey images.
        crop: For classifiers: keep the aspect ratio and this share of the image about its centre.
        crop_mode: With ``crop``: ``"squash"`` gives up the aspect ratio, and ``"border"`` pads the shorter side,
            as ``"pad"`` does in black. ``"floor"`` puts an uneven centre half a pixel earlier, as transformers does.
        multiple: With ``keep_aspect``: both sides are rounded to a multiple of this.
        bgr: The model takes blue first. ``mean`` and ``std`` are in its order.
        keep_aspect: ``size`` is the length of the shorter side, and the limit of the longer.
        pixel_range: The stored values of black and white. It is applied as a file is read.
        refusal: Why images cannot be prepared as the model's library does it.
    """

    size: Sequence[int] | None = None
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    crop: float | None = None
    interpolation: str = "bilinear"
    keep_aspect: bool = False
    pixel_range: PixelRange = None
    crop_mode: str | None = None
    multiple: int | None = None
    bgr: bool = False
    refusal: str | None = None

    def __post_init__(self) -> None:
        if not self.mean or len(self.std) != len(self.mean) or min(self.std) <= 0:
            raise DubitoError(
                f"mean is {tuple(self.mean)} and std is {tuple(self.std)}; give three values of each for RGB, "
                "one for grey or one for each channel of a volume, on the 0..1 scale, with std above 0."
            )
        if self.size is not None and (len(self.size) not in (2, 3) or min(self.size) < 1):
            raise DubitoError(f"size is {tuple(self.size)}; give a positive (height, width).")
        check_size(self.size or (), "size")
        if self.pixel_range is not None and not (
            len(self.pixel_range) == 2 and -math.inf < self.pixel_range[0] < self.pixel_range[1] < math.inf
        ):
            raise DubitoError(f"pixel_range is {tuple(self.pixel_range)}; give a low and a high, such as 0,4095.")

    def __call__(self, image: np.ndarray) -> Tensor:
        """The (1, channels, H, W) input for an HxWx3 RGB image, and likewise for a volume."""
        return self.normalise(self.scaled(image))

    def scaled(self, image: np.ndarray) -> Tensor:
        """The (1, channels, *) image at the working size, in 0..1."""
        if self.refusal:
            raise DubitoError(self.refusal)
        # Bytes resize several times as fast as floats.
        pixels = torch.from_numpy(np.array(image if image.dtype == np.uint8 else to_float(image), order="C"))
        pixels = self._resized(pixels.movedim(-1, 0)[None])
        return pixels.contiguous().float().div_(255) if image.dtype == np.uint8 else pixels

    def normalise(self, images: Tensor) -> Tensor:
        """Model input from (B, channels, *) values in 0..1. RGB turns grey, or grey RGB, as the model needs."""
        channels, across = images.shape[1], [1] * (images.ndim - 2)
        if (channels, len(self.mean)) == (3, 1):
            images = (images * images.new_tensor(_LUMA).view(3, *across)).sum(1, keepdim=True)
        elif channels != len(self.mean) and (channels, len(self.mean)) != (1, 3):
            raise DubitoError(
                f"The input has {channels} channels as it is read, and mean and std are for {len(self.mean)}. Images "
                "are read as grey or RGB, so call a model of other bands on a tensor; otherwise give one for each."
            )
        mean, std = images.new_tensor([self.mean, self.std]).view(2, -1, *across)
        return ((images.flip(1) if self.bgr else images) - mean).div_(std)

    def picture(self, image: Tensor) -> np.ndarray:
        """An HxWx3 uint8 picture of one (channels, H, W) model input."""
        pixels = image.detach().float()
        if len(image) == len(self.mean):
            mean, std = pixels.new_tensor([self.mean, self.std])[:, :, None, None]
            pixels = torch.addcmul(mean, pixels, std)
            pixels = pixels.flip(0) if self.bgr else pixels
        low, high = pixels.aminmax()
        if low < -0.2 or high > 1.2:  # a loader normalised it in some other way
            pixels = (pixels - low) / (high - low).clamp(min=1e-9)
        planes = (pixels[:3] * 255).clamp_(0, 255).round_().byte().cpu().numpy()
        return cv2.merge(list(planes) if len(planes) == 3 else [planes[0]] * 3)

    def describe(self) -> str:
        size = "at their own size" if self.size is None else f"at {'x'.join(map(str, self.size))}"
        size = f"of at most {size[3:]} either way up" if self.keep_aspect else size
        mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        size += ", values {:g} to {:g}".format(*self.pixel_range) if self.pixel_range else ""
        return f"images {size}, mean {mean}, std {std}"

    def _resized(self, pixels: Tensor) -> Tensor:
        if self.size is None:
            return pixels
        if len(self.size) != pixels.ndim - 2:
            raise DubitoError(f"size is {tuple(self.size)}; give two lengths for images, and three for volumes.")
        if len(self.size) == 3:
            return resized(pixels.float(), self.size)
        (height, width), source = self.size, pixels.shape[2:]
        if self.keep_aspect:
            scale = min(height / min(source), width / max(source))
            step = self.multiple or 1
            height, width = (step * max(1, round(length * scale / step)) for length in source)
        target = self._before_crop(source, self.size, self.crop) if self.crop else (height, width)
        if source != target:
            pixels = F.interpolate(pixels, target, mode=self.interpolation, antialias=True)
        if target[0] < height or target[1] < width:
            pixels = self._padded(pixels, max(height, target[0]), max(width, target[1]))
        whole = math.floor if self.crop_mode == "floor" else round
        top, left = whole((pixels.shape[2] - height) / 2), whole((pixels.shape[3] - width) / 2)
        return pixels[:, :, top : top + height, left : left + width]

    def _before_crop(self, source: Sequence[int], size: Sequence[int], crop: float) -> tuple[int, ...]:
        frame = tuple(int(length / crop) for length in size)
        if self.crop_mode == "squash":
            return frame
        scales = frame[0] / source[0], frame[1] / source[1]
        if self.crop_mode in ("border", "pad"):
            return tuple(max(1, round(length * min(scales))) for length in source)
        return tuple(int(length * max(scales) + 1e-6) for length in source)

    def _padded(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """As timm does it: a border in the mean colour, and black where a crop is larger than the image."""
        colour = torch.tensor(self.mean if self.crop_mode == "border" else [0.0]).view(1, -1, 1, 1)
        colour = (255 * colour).round().byte() if pixels.dtype == torch.uint8 else colour
        canvas = colour.expand(*pixels.shape[:2], height, width).clone()
        top, left = (height - pixels.shape[2]) // 2, (width - pixels.shape[3]) // 2
        canvas[:, :, top : top + pixels.shape[2], left : left + pixels.shape[3]] = pixels
        return canvas
