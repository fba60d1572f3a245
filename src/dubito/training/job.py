"""From a labelled split to a saved predictor."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import borrowed_generators
from dubito.data.layouts import Split
from dubito.data.preprocess import Preprocess
from dubito.data.render import render_drive
from dubito.models.light_fpn import LightFPN
from dubito.predictor.wrap import on_device, wrap
from dubito.training.loop import Pair, Recipe, Source, Step, train_steps

_DEFAULT_PIXELS = 512 * 512
# Drives below this seed are never trained on, so demos and tests can use them.
FIRST_TRAINING_DRIVE = 10_000


def train_segmenter(
    split: Split,
    out: Path,
    recipe: Recipe,
    *,
    encoder: str,
    pretrained: bool = True,
    size: tuple[int, int] | None = None,
    rendered: int = 0,
    device: str | None = None,
    half: bool = False,
) -> Iterator[Step]:
    """Train a ``LightFPN``, yielding after each step and saving to ``out`` after each epoch.

    Args:
        size: The working (H, W); by default the first image's, scaled down to a quarter of a megapixel.
        rendered: Fresh rendered street frames to add to each epoch. They have CamVid's 11 classes.
    """
    num_classes = max(2, split.check())
    if rendered and num_classes != 11:
        raise DubitoError(f"Rendered frames have CamVid's 11 classes and this data has {num_classes}; leave them out.")
    height, width = size or _working_size(split[0].image.shape[:2])
    preprocess = Preprocess((height, width))
    sources: list[Source] = [partial(_read, split, index, preprocess) for index in range(len(split))]
    sources += [partial(_render, (height, width))] * rendered
    recipe = replace(recipe, crop=(min(recipe.crop[0], height), min(recipe.crop[1], width)))
    with borrowed_generators(torch.device("cpu"), recipe.seed):
        model = on_device(_create(encoder, num_classes, pretrained), device)
        predictor = wrap(model, size=(height, width), class_names=split.class_names, palette=split.palette)
        for step in train_steps(model, sources, preprocess.normalise, recipe):
            if step.ends_epoch:
                predictor.save(out, half=half)
            yield step


def _create(encoder: str, num_classes: int, pretrained: bool) -> nn.Module:
    try:
        model = LightFPN(encoder, num_classes, pretrained=pretrained)
    except DubitoError:
        raise
    except Exception as error:
        raise DubitoError(
            f"Cannot create the encoder {encoder} ({first_line(error)}); check the connection, train without "
            "pretrained weights, or try resnet18."
        ) from error
    return model.to(memory_format=torch.channels_last)


def _working_size(size: tuple[int, ...]) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(_DEFAULT_PIXELS / math.prod(size)))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _read(split: Split, index: int, preprocess: Preprocess, rng: np.random.Generator) -> Pair:
    example = split[index]
    image = preprocess.scaled(example.image)[0].permute(1, 2, 0).contiguous().numpy()
    labels = np.asarray(example.target, np.int16)
    return image, cv2.resize(labels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _render(size: tuple[int, int], rng: np.random.Generator) -> Pair:
    frame = next(render_drive(int(rng.integers(FIRST_TRAINING_DRIVE, 2**31)), frames=1, size=size))
    return frame.image.astype(np.float32) / 255, frame.labels
