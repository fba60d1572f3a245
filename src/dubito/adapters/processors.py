"""What an image processor of transformers does, as a ``Preprocess``."""

from typing import Any

import numpy as np
import transformers
from PIL import Image

from dubito.adapters.base import WIDEST
from dubito.adapters.timm import preprocess_of as timm_preprocess_of
from dubito.data.preprocess import Preprocess

_SHARP = (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
# These two stand in the code of LeViT's and ConvNeXt's processors, not in their settings.
_LEVIT_SHARE, _UNCROPPED_FROM = 224 / 256, 384
_MOST_ERROR = 0.03  # of the range of values, on average over a smooth picture


def processor_of(source: str) -> Any:
    """The image processor in a folder or a repository, if there is one."""
    if not source:
        return None
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def preprocess_of(processor: Any, config: Any, task: str) -> Preprocess | None:
    channels = getattr(config, "num_channels", 3)
    if processor is None:
        return None
    try:
        # Processors scale, shift and normalise in many ways, all of them linear.
        black, white, red = (_level(processor, colour, channels) for colour in ("black", "white", "red"))
    except ValueError:  # It is for other channels than the model's.
        return None
    settings = processor.to_dict()
    if "data_config" in settings:
        return timm_preprocess_of(settings["data_config"], channels)
    mean, std = (tuple((each / (white - black)).round(6).tolist()) for each in (0 - black, 1))
    interpolation = "bicubic" if settings.get("resample") in _SHARP else "bilinear"
    bgr = bool((red - black).argmax() == 2)
    preprocess = Preprocess(mean=mean, std=std, interpolation=interpolation, bgr=bgr, **_geometry(settings, task))
    if _agrees(preprocess, processor, task):
        return preprocess
    refusal = (
        f"dubito cannot resize images as {settings['image_processor_type']} does; give the size to resize them to, "
        "with --size (size= in Python), or call the predictor on that processor's tensors."
    )
    return Preprocess(mean=mean, std=std, interpolation=interpolation, bgr=bgr, refusal=refusal)


def _agrees(preprocess: Preprocess, processor: Any, task: str) -> bool:
    """Whether a classifier gets the processor's picture, and any other model its size: settings do not say all."""
    if task != "classification":
        is_sized = preprocess.size is not None or not getattr(processor, "do_resize", False)
        # ZoeDepth's mirrors the image's edges, and cuts them off the map afterwards.
        return is_sized and not (type(processor).__name__.startswith("ZoeDepth") and processor.do_pad)
    coarse = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8))
    image = coarse.resize((144, 96), Image.Resampling.BILINEAR).convert("L" if len(preprocess.mean) == 1 else "RGB")
    expected = processor(image, return_tensors="pt")["pixel_values"]
    found = preprocess(np.asarray(image.convert("RGB")))
    return found.shape == expected.shape and float((found - expected).abs().mean()) * max(preprocess.std) < _MOST_ERROR


def _level(processor: Any, colour: str, channels: int) -> np.ndarray:
    """The model's input in each channel, for an image of one colour."""
    image = Image.new("L" if channels == 1 else "RGB", (64, 64), colour)
    pixels = processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]


def _geometry(settings: dict[str, Any], task: str) -> dict[str, Any]:
    """The options of ``Preprocess`` that resize and crop. Only classifiers are cropped: a map covers the image."""
    given = settings.get("size") or {}
    size, kind = _size(given), settings["image_processor_type"]
    if not size or not settings.get("do_resize", True):
        return {}
    if task != "classification":
        if settings.get("keep_aspect_ratio"):
            multiple = int(settings.get("ensure_multiple_of") or 1)
            return {"size": (min(size), WIDEST * min(size)), "keep_aspect": True, "multiple": multiple}
        if given.get("max_height"):
            return {"size": (min(size), max(size)), "keep_aspect": True}
        if not given.get("shortest_edge"):
            return {"size": size}
        return {"size": (size[0], given.get("longest_edge") or WIDEST * size[0]), "keep_aspect": True}
    if kind.startswith("Donut"):
        return {"size": size, "crop": 1.0, "crop_mode": "pad"}
    share = _LEVIT_SHARE if kind.startswith("Levit") else settings.get("crop_pct") or 1.0
    if settings.get("do_center_crop") and (kept := _size(settings.get("crop_size") or {})):
        if kind.startswith("Perceiver"):  # it crops first, and its two sizes have each other's meaning
            return {"size": size, "crop": size[0] / kept[0], "crop_mode": "floor"}
        mode = "floor" if "shortest_edge" in given else "squash"
        return {"size": kept, "crop": share * kept[0] / size[0], "crop_mode": mode}
    is_cropped = "shortest_edge" in given and size[0] < _UNCROPPED_FROM
    return {"size": size, "crop": share if is_cropped else None, "crop_mode": "floor"}


def _size(size: dict[str, int]) -> tuple[int, int] | None:
    if size.get("height"):
        return size["height"], size["width"]
    if size.get("max_height"):
        return size["max_height"], size["max_width"]
    return (size["shortest_edge"],) * 2 if size.get("shortest_edge") else None
