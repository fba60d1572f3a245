"""Regions that may overlap: a folder of black and white masks for each class, beside the images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dubito.core.errors import DubitoError
from dubito.data.layouts.listing import folders_in, images_in
from dubito.data.layouts.mask_folders import binary_reader, holds_classes
from dubito.data.layouts.pairing import MASK_FOLDERS, Folders, find_folders, targets_by_image
from dubito.data.layouts.split import Layout, Options, Record, Split, read_aligned
from dubito.data.masks import MaskReader


@dataclass(frozen=True)
class ClassMasks:
    """For one image, each class's reader and mask. Many tools write no mask for a class that is not in the image."""

    source: str
    masks: tuple[tuple[MaskReader, Path | None], ...]

    @property
    def paths(self) -> list[Path]:
        return [path for _, path in self.masks if path]

    def __call__(self, size: tuple[int, ...]) -> np.ndarray:
        planes = (read_aligned(read, path, self.source) if path else np.zeros(size) for read, path in self.masks)
        return np.stack([plane.astype(np.int8) for plane in planes])


def find(root: Path) -> dict[str | None, Folders]:
    return {name: each for name, each in find_folders(root, MASK_FOLDERS).items() if holds_classes(each)}


def load(folders: Folders, options: Options) -> Split:
    images, own = list(images_in(folders.images)), folders_in(folders.targets)
    # A split that lacks a class must still number the others as the other splits do.
    names = sorted({name for each in (folders, *find(options.root).values()) for name in folders_in(each.targets)})
    masks = [targets_by_image(Folders(folders.images, own[name]), images) if name in own else {} for name in names]
    if lonely := [image for image in images if not any(image in each for each in masks)]:
        raise DubitoError(
            f"{lonely[0]} has no mask of the same name in any folder of {folders.targets}. Add a black one if it shows "
            "none of the classes, or move the image away."
        )
    for name, paired in zip(names, masks, strict=True):
        unpaired = {image.stem for image in images if image not in paired}
        if (
            stray := next((each for each in own[name].glob("*.*") if each.stem in unpaired), None)
            if name in own
            else None
        ):
            raise DubitoError(f"{stray} is no image, so its class would count as absent. Save the masks as PNG.")
    readers = [binary_reader(list(each.values()), options) for each in masks]
    records = [
        Record(
            str(image), ClassMasks(str(image), tuple(zip(readers, (each.get(image) for each in masks), strict=True)))
        )
        for image in images
    ]
    return Split(LAYOUT.name, LAYOUT.task, records, class_names=tuple(names))


LAYOUT: Layout[Folders] = Layout("region_folders", "multilabel_segmentation", "images/ beside masks/CLASS/", find, load)
