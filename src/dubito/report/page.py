"""Self-contained HTML pages."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from dubito.core.files import replacing


def write_page(path: Path, template: str, **context: object) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # slow to import

    loader = PackageLoader("dubito.report")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    with replacing(path) as partial:
        partial.write_text(templates.get_template(template).render(context), "utf-8", errors="replace")


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def embedded(picture: np.ndarray) -> str:
    """An RGB picture as the source of an ``img``."""
    image, file = Image.fromarray(picture), io.BytesIO()
    image.thumbnail((1440, 720))
    image.save(file, "JPEG", quality=80)
    return data_uri(file.getvalue(), "image/jpeg")
