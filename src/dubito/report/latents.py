"""Pictures of what a VAE has learned."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from dubito.core.files import replacing
from dubito.models.vae import VAE
from dubito.report.charts import Chart, chart

PICTURES = ("samples.png", "reconstructions.png", "latents.png")
_ROW = 12


@torch.no_grad()
def write_vae_pictures(model: VAE, images: Tensor, folder: Path, labels: Tensor | None = None) -> None:
    """Samples; images over their reconstructions and the std of those; and the two latents that vary most."""
    codes = model.encode(images).chunk(2, 1)[0]
    mean, log_var = model(images[:_ROW]).chunk(2, 1)
    sheets = (
        make_grid(model.sample(4 * _ROW), _ROW),
        make_grid(torch.cat([images[:_ROW], mean, 2 * (log_var / 2).exp()]), len(mean)),
    )
    for name, sheet in zip(PICTURES, sheets, strict=False):
        with replacing(folder / name) as partial:
            Image.fromarray((sheet.clamp(0, 1) * 255).byte().permute(1, 2, 0).cpu().numpy()).save(partial, "PNG")
    charts: list[Chart] = []
    first, second = np.resize(codes.var(0, correction=0).argsort(descending=True).cpu().numpy(), 2)
    with chart(charts, "Latents", "", f"latent {first}", f"latent {second}") as axes:
        colours = {} if labels is None else {"c": labels.cpu(), "cmap": "tab10"}
        axes.scatter(codes[:, first].cpu(), codes[:, second].cpu(), s=8, **colours)  # type: ignore[arg-type]
    with replacing(folder / PICTURES[2]) as partial:
        partial.write_bytes(charts[0].png)
