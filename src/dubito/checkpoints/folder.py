"""Reading and writing a saved folder.

The tensors are named after their checksum and written first; replacing the manifest then switches the
folder from the old save to the new one in a single step.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dubito.checkpoints.migration import from_version_1
from dubito.core.errors import DubitoError, first_line
from dubito.core.files import replacing

MANIFEST = "dubito.json"
FORMAT_VERSION = 2
_TENSORS_NAME = re.compile(r"tensors-[0-9a-f]{12}\.safetensors")


def write_folder(folder: Path, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    copies = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    data = safetensors.torch.save(copies)
    checksum = hashlib.sha256(data).hexdigest()
    manifest = json.dumps({"version": FORMAT_VERSION, "sha256": checksum, **settings}, indent=1) + "\n"
    try:
        _write(_tensors_path(folder, checksum), data)
        _write(folder / MANIFEST, manifest.encode())
    except OSError as error:
        raise DubitoError(f"Cannot save to {folder} ({error.strerror}); choose another folder.") from error
    for path in folder.iterdir():
        if _TENSORS_NAME.fullmatch(path.name) and path != _tensors_path(folder, checksum):
            path.unlink()


def read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not (folder / MANIFEST).is_file():
        raise DubitoError(
            f"{folder} is not a saved predictor: there is no {MANIFEST} in it; check the path, "
            "or name a model and give a checkpoint file as its weights."
        )
    try:
        settings = json.loads((folder / MANIFEST).read_bytes())
        version = settings.pop("version")
        if version in (1, FORMAT_VERSION):
            checksum = settings.pop("sha256")
            path = _tensors_path(folder, checksum)
            data, settings = path.read_bytes(), from_version_1(settings) if version == 1 else settings
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, error) from error
    if version not in (1, FORMAT_VERSION):
        raise DubitoError(
            f"{folder} has format version {version}, and this dubito reads up to {FORMAT_VERSION}; upgrade dubito."
        )
    if hashlib.sha256(data).hexdigest() != checksum:
        raise damaged(folder, ValueError(f"{path.name} does not match its checksum"))
    return settings, safetensors.torch.load(data)


def damaged(folder: Path, error: Exception) -> DubitoError:
    cause = f"{MANIFEST} has no valid {error}" if isinstance(error, KeyError) else first_line(error)
    return DubitoError(f"The saved predictor in {folder} is damaged ({cause}); restore it or save it again.")


def _tensors_path(folder: Path, checksum: str) -> Path:
    return folder / f"tensors-{checksum[:12]}.safetensors"


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
