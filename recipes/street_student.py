"""Train ``street`` further on CamVid's labels, and on the classes and features that its teacher gives.

``recipes/street.py`` has its command.

The teacher's maps are moved with each random view, and pasted with each pasted region, so the teacher never runs here.
A stopped run goes on from its last checkpoint.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import dubito
from dubito.core.labels import IGNORE
from dubito.core.opencv import cv2
from dubito.data.corruptions import CORRUPTIONS
from dubito.data.images import to_float, to_uint8
from dubito.data.render import render_drive
from dubito.models.light_fpn import LightFPN, resized_like
from dubito.training.augment import augment
from dubito.training.plans import FIRST_TRAINING_DRIVE
from dubito.training.recipe import Recipe
from recipes.street_teacher import CLASSES, COMPONENTS

RECIPE = Recipe(crop=(256, 320), zoom=(0.65, 1.7), focus=0.6, learning_rate=3e-3, settle=0.07)
FROZEN = ("conv_stem", "bn1", "blocks.0", "blocks.1.0")
START_SHARE = 0.4
STRIDE = 8  # of the teacher's maps
SMALL_CLASSES = (2, 6, 7, 8, 9, 10)
RENDERED_SHARE, RENDERED_FRAMES = 0.04, 150

View = tuple[np.ndarray, np.ndarray, Tensor]
"""An (H, W, 3) image, its (H, W) labels, and the teacher's (D, H / 8, W / 8) maps, which are 0 where it saw nothing."""


class Views:
    def __init__(self, folder: Path, foreign_share: float = 0.1, pasted_share: float = 0.25) -> None:
        self.foreign_share, self.pasted_share = foreign_share, pasted_share
        items = [load_file(path) for path in sorted(folder.glob("*.safetensors"))]
        self.streets, self.foreign = ([each for each in items if ("labels" in each) == own] for own in (True, False))
        frames = (next(render_drive(FIRST_TRAINING_DRIVE + seed, frames=1)) for seed in range(RENDERED_FRAMES))
        untaught = torch.zeros(1, 1, CLASSES + COMPONENTS)
        self.rendered = [
            {"image": torch.tensor(each.image), "labels": torch.tensor(each.labels), "taught": untaught}
            for each in frames
        ]

    def sample(self, recipe: Recipe, rng: np.random.Generator) -> View:
        others = [self.foreign_share, RENDERED_SHARE]
        kind = rng.choice(3, p=[1 - sum(others), *others])
        view = _view((self.streets, self.foreign, self.rendered)[kind], recipe, rng)
        # Known things are pasted too, so that a pasted edge is no sign of a foreign one.
        if kind == 0 and rng.random() < 0.4 and recipe.crop:
            other = _view(self.streets, recipe, rng)
            view = _pasted(view, other, np.isin(other[1], rng.choice(SMALL_CLASSES, 3, replace=False)))
        if kind == 0 and rng.random() < self.pasted_share:
            other = _view(self.foreign, replace(recipe, zoom=(0.4, 1.0)), rng)
            view = _pasted(view, other, _blob(other[2], view[1].shape, rng))
        if kind == 1 and rng.random() < 0.6:
            other = _view(self.streets, recipe, rng)
            view = _pasted(view, other, np.isin(other[1], rng.choice(CLASSES, 6, replace=False)))
        image = _other_camera(view[0], rng) if kind != 1 and rng.random() < 0.45 else view[0]
        for name in ("noise", "darkness"):
            if rng.random() < 0.1:
                image = CORRUPTIONS[name].change(image, rng.uniform(0, 0.15) * CORRUPTIONS[name].most, rng)
        return image, *view[1:]


def _other_camera(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Without this, the model tells foreign images by their colours and their blur, and gives up on other cameras."""
    grey, shrink = image.mean(2, keepdims=True), 3 ** -rng.random() if rng.random() < 0.6 else 1
    mix = (np.eye(3) * rng.uniform(0.7, 2.2) + rng.normal(0, 0.2, (3, 3))).astype(np.float32)
    image = grey.mean() + (grey - grey.mean()) * rng.uniform(0.8, 1.5) + (image - grey) @ mix
    small = cv2.resize(image.clip(0, 1), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
    small = cv2.addWeighted(small, 1 + (sharpening := rng.random()), cv2.GaussianBlur(small, (3, 3), 1), -sharpening, 0)
    jpeg = cv2.imencode(".jpg", to_uint8(small.clip(0, 1)), [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])[1]
    return to_float(cv2.resize(cv2.imdecode(jpeg, cv2.IMREAD_COLOR), image.shape[1::-1]))


def _view(items: list[dict[str, Tensor]], recipe: Recipe, rng: np.random.Generator) -> View:
    item = items[rng.integers(len(items))]
    image = to_float(item["image"].numpy())
    if "labels" not in item:
        image = cv2.resize(image, (480, 360))
    labels = item["labels"].char().numpy() if "labels" in item else np.full(image.shape[:2], IGNORE, np.int8)
    x, y = np.meshgrid(*((np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1 for side in image.shape[1::-1]))
    image, moved = augment(image, {"labels": labels, "x": x, "y": y}, recipe, rng)
    grid = F.avg_pool2d(torch.from_numpy(np.stack([moved["x"], moved["y"]])), STRIDE).permute(1, 2, 0)[None]
    taught = item["taught"].permute(2, 0, 1)[None].float()
    taught = F.grid_sample(taught, grid.nan_to_num(), padding_mode="border", align_corners=False)[0]
    if "labels" not in item:  # the teacher's guesses at foreign things would teach the model to guess everywhere
        taught[:CLASSES] *= 0.2 * (taught[:CLASSES].amax(0) > 0.9)
    return image, moved["labels"], taught * grid[0, ..., 0].isfinite()


def _blob(taught: Tensor, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A region whose features are like those of one place in it, so that it often has the outline of a thing."""
    seen = taught[-1].nonzero().numpy()
    row, column = seen[rng.integers(len(seen), size=2)].mean(0).astype(int)
    likeness = F.cosine_similarity(taught[CLASSES:], taught[CLASSES:, row, column, None, None], dim=0).numpy()
    rows, columns = np.indices(likeness.shape)
    likeness -= (np.hypot(rows - row, columns - column) / (3 * 6 ** rng.random())) ** 2 / 2
    return cv2.resize(likeness, size[::-1]) > 0.3


def _pasted(view: View, other: View, where: np.ndarray) -> View:
    share = F.avg_pool2d(torch.from_numpy(where)[None].float(), STRIDE)
    soft = cv2.GaussianBlur(where.astype(np.float32), (3, 3), 0.6)[..., None]
    return view[0] + soft * (other[0] - view[0]), np.where(where, other[1], view[1]), view[2].lerp(other[2], share)


class Student(nn.Module):
    """The model, with two heads that predict the teacher's features and are dropped after training."""

    def __init__(self, model: LightFPN) -> None:
        super().__init__()
        self.model, widths = model, model.encoder.feature_info.channels()
        self.laterals = nn.ModuleList(nn.Conv2d(each, 256, 1) for each in widths[-2:])
        self.of_encoder = nn.Sequential(nn.ReLU(), nn.Conv2d(256, COMPONENTS, 1))
        self.of_decoder = nn.Sequential(nn.Conv2d(model.classifier.in_channels, 128, 1), nn.ReLU())
        self.of_decoder.append(nn.Conv2d(128, COMPONENTS, 1))

    def forward(self, images: Tensor, labels: Tensor, taught: Tensor) -> Tensor:
        with torch.autocast("cpu"):
            encoded = self.model.encode(images)
            blended = self.model.blend(encoded)
            logits = self.model.classifier(self.model.dropout(blended))
            fine, coarse = (lateral(each) for lateral, each in zip(self.laterals, encoded[-2:], strict=True))
            deep = self.of_encoder(fine + resized_like(coarse, fine))
            shallow = self.of_decoder(F.avg_pool2d(blended, STRIDE // 2))
        probs, features = taught.split([CLASSES, COMPONENTS], 1)
        seen = features[:, -1:] != 0
        errors = [(resized_like(each.float(), features) - features).square() for each in (deep, shallow)]
        imitation = (seen * (2 * errors[0] + 0.5 * errors[1])).mean()
        shares, log_probs = _shares(labels), logits.float().contiguous().log_softmax(1)
        labelled = shares.sum(1, keepdim=True)
        weights = F.avg_pool2d(1.1 - labelled, STRIDE // 2)
        soft = -(F.avg_pool2d(log_probs, STRIDE // 2) * probs * weights).sum(1).mean()
        own, sizes = log_probs.exp(), shares.sum((0, 2, 3))
        shared, claimed = (own * shares).sum((0, 2, 3)), (own * labelled).sum((0, 2, 3))
        soft_iou = (shared / (claimed + sizes - shared).clamp(min=1))[sizes > 0].mean()
        hard = -(log_probs * shares).sum() / sizes.sum() + 1 - soft_iou
        return torch.stack([hard, 0.5 * soft, imitation])


def _shares(labels: Tensor) -> Tensor:
    """(B, C, H / 2, W / 2): the share of each class in the pixels behind each of the model's logits."""
    corners = F.pixel_unshuffle(labels[:, None], 2) + 1
    counts = torch.zeros(len(labels), CLASSES + 1, *corners.shape[2:])
    return counts.scatter_add_(1, corners, torch.full(corners.shape, 0.25))[:, 1:]


def _keep_in_float32(layer: nn.Module) -> None:
    """The CPU's gradients of 5x5 depthwise convolutions take up to 20 times as long in bfloat16."""
    forward = torch.autocast("cpu", enabled=False)(layer.forward)
    layer.forward = lambda maps: forward(maps.float()).bfloat16()


def main(teacher: Path, start: Path, out: Path, steps: int) -> None:
    torch.manual_seed(0)
    predictor, views = dubito.load(start).unfitted(), Views(teacher)
    student = Student(predictor.model).to(memory_format=torch.channels_last).requires_grad_().train()
    for name in FROZEN:
        student.model.encoder.get_submodule(name).requires_grad_(False).eval()
    groups = [
        {"params": [each], "lr": RECIPE.learning_rate * (0.4 if name.startswith("model.encoder") else 1)}
        | {"weight_decay": RECIPE.weight_decay * (each.ndim > 1)}
        for name, each in student.named_parameters()
        if each.requires_grad
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: RECIPE.rate_at(step, steps))
    parts, checkpoint = (student, optimizer, schedule), out.with_suffix(".pt")
    for part, state in zip(parts, torch.load(checkpoint) if checkpoint.exists() else (), strict=False):
        part.load_state_dict(state)
    wide, summed = [each for each in student.modules() if getattr(each, "kernel_size", 0) == (5, 5)], torch.zeros(3)
    for layer in wide:
        _keep_in_float32(layer)
    for step in range(schedule.last_epoch, steps):
        is_settling, rng = step >= steps * (1 - RECIPE.settle), np.random.default_rng(step)
        batch = [views.sample(RECIPE.settled() if is_settling else RECIPE, rng) for _ in range(4 if is_settling else 8)]
        images, labels, taught = zip(*batch, strict=True)
        images = torch.cat([replace(predictor.preprocess, size=None)(each) for each in images])
        images, taught = (x.contiguous(memory_format=torch.channels_last) for x in (images, torch.stack(taught)))
        losses = student(images, torch.from_numpy(np.stack(labels)).long(), taught)
        optimizer.zero_grad()
        losses.sum().backward()
        optimizer.step()
        schedule.step()
        summed += losses.detach()
        if (step + 1) % 100 == 0:
            print(f"step {step + 1}: labels, teacher's classes, teacher's features", summed / 100, flush=True)
            torch.save([part.state_dict() for part in parts], checkpoint)
            summed.zero_()
    for layer in wide:
        del layer.forward
    student.eval().to(memory_format=torch.contiguous_format)
    # Weights between the start and the end did better than either, on val and on other cameras.
    for name, first in dubito.load(start).model.state_dict().items():
        if first.is_floating_point():
            predictor.model.state_dict()[name].lerp_(first, START_SHARE)
    predictor.save(out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), int(sys.argv[4]))
