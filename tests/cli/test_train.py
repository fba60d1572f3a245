import numpy as np
from PIL import Image

import dubito
from dubito.training.augment import augment


def squares(seed):
    """A red square on blue, and its mask."""
    top, left = np.random.default_rng(seed).integers(4, 28, 2)
    mask = np.zeros((64, 64), np.uint8)
    mask[top : top + 32, left : left + 32] = 1
    return np.array([[30, 30, 200], [200, 30, 30]], np.uint8)[mask], mask


def test_augmented_masks_stay_on_their_images():
    image, mask = squares(0)
    for seed in range(20):
        view, labels = augment(image.astype(np.float32) / 255, mask, (48, 56), np.random.default_rng(seed))
        assert ((view[..., 0] > view[..., 2]) == labels)[labels >= 0].mean() > 0.98


def test_training_learns_an_easy_task(run, tmp_path):
    for seed in range(8):
        for folder, pixels in zip(("images", "masks"), squares(seed), strict=True):
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / "data" / folder / f"{seed}.png")
    command = "train --data data --out run --encoder test_resnet --no-pretrained --epochs 15 --batch-size 4"
    run(command)
    image, mask = squares(99)
    assert (dubito.load("run").predict(image).labels[0].numpy() == mask).mean() > 0.9
    assert "--overwrite" in run(command, status=1)
