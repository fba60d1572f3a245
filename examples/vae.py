"""A VAE with two latents learns where a disc is, and finds a ring unusual. Writes three pictures to vae/."""

import sys
from pathlib import Path

import torch

import dubito
from dubito.models import VAE
from dubito.report.latents import write_vae_pictures

torch.manual_seed(0)
centres = 5 + 10 * torch.rand(512, 2)
distances = torch.cdist(centres, torch.cartesian_prod(*[torch.arange(20.0)] * 2)).view(-1, 1, 20, 20)
discs, rings = (distances < 4).float(), ((distances - 4).abs() < 1).float()

model = VAE((1, 20, 20), latents=2, width=128, convolutional=False, likelihood="bernoulli")
steps = int(sys.argv[1]) if sys.argv[1:] else 1500
p = dubito.train(model, [(disc, 0) for disc in discs], "vae", steps=steps, calibrate=False)

out = p(discs[:4])  # out.mean is the reconstruction, and out.total its variance at each pixel
print(f"Anomaly: discs {p.model.anomaly(discs).mean():.2f}, rings {p.model.anomaly(rings).mean():.2f} nats a pixel")
write_vae_pictures(p.model, discs, Path("vae"), labels=centres[:, 0].long())
