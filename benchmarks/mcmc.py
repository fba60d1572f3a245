"""Effective samples a second, warm-up included, beside emcee and Pyro. Run it with ``python -m benchmarks.mcmc``.

dubito and emcee run 64 chains at once. Pyro runs one, since it gives each chain a process, with its compiler on.
"""

import time
import warnings

import arviz
import emcee
import numpy as np
import torch
from pyro.infer import HMC, MCMC
from torch.distributions import biject_to, constraints

from dubito import mcmc

CHAINS = 64
_PRECISION = np.linalg.inv(0.9 ** np.abs(np.subtract.outer(*[np.arange(5)] * 2)))
PRECISIONS = {np: _PRECISION, torch: torch.from_numpy(_PRECISION).float()}
# Each is written once for either array library, with its number of dimensions.
TARGETS = {
    "The coin": (
        lambda x, lib: lib.where(abs(x - 0.5) < 0.5, 70 * lib.log(x) + 48 * lib.log(1 - x), -np.inf).sum(-1),
        1,
    ),
    "Correlated Gaussian, 5-D": (lambda x, lib: -(x @ PRECISIONS[lib] * x).sum(-1) / 2, 5),
    "Exponential on 0..2": (lambda x, lib: lib.where(abs(x - 1) < 1, -x, -np.inf).sum(-1), 1),
}


def with_emcee(target, start: torch.Tensor) -> np.ndarray:
    sampler = emcee.EnsembleSampler(*start.shape, target, args=[np], vectorize=True)
    sampler.run_mcmc(start.numpy(), 4500)
    return sampler.get_chain(discard=500)


def with_pyro(target, start: torch.Tensor) -> np.ndarray:
    # It cannot tune its step against a wall, so a bounded target is stretched over the line, as in its own models.
    high = next((high for high in (1.0, 2.0) if not target(start[0] * 0 + high + 0.01, torch).isfinite()), None)
    back = biject_to(constraints.interval(0.0, high) if high else constraints.real)

    def potential(values: dict[str, torch.Tensor]) -> torch.Tensor:
        points = back(values["x"])
        return -target(points, torch) - back.log_abs_det_jacobian(values["x"], points).sum()

    # Its default path of 2 pi comes back to its start on a Gaussian, so it gets the length that suits one.
    kernel = HMC(potential_fn=potential, full_mass=True, trajectory_length=1.5, jit_compile=True)
    run = MCMC(kernel, 1000, 300, initial_params={"x": start[0]}, disable_progbar=True)
    run.run()
    return back(run.get_samples()["x"])[:, None].numpy()


SAMPLERS = {
    "dubito Metropolis-Hastings": lambda target, start: (
        mcmc.metropolis_hastings(lambda x: target(x, torch), start, 4000).samples
    ),
    "emcee": with_emcee,
    "dubito HMC": lambda target, start: mcmc.hmc(lambda x: target(x, torch), start, 1000).samples,
    "Pyro HMC": with_pyro,
}


def rate(sampler, target, dimensions: int) -> float:
    torch.manual_seed(0)
    began = time.process_time()
    samples = np.asarray(sampler(target, 0.4 + 0.2 * torch.rand(CHAINS, dimensions)))
    seconds = time.process_time() - began
    return min(float(arviz.ess(samples[..., axis].T)) for axis in range(dimensions)) / seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Effective samples a second |", " | ".join(TARGETS), "|\n" + "|---" * (len(TARGETS) + 1) + "|")
    for name, sampler in SAMPLERS.items():
        print(f"| {name} |", " | ".join(f"{rate(sampler, *each):,.0f}" for each in TARGETS.values()), "|", flush=True)
