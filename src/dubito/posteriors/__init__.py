"""What varies between draws: one method a file, beside the pieces that they share in ``parts``."""

from dubito.core.protocols import Posterior
from dubito.posteriors.auto import Auto
from dubito.posteriors.bbb import BayesByBackprop
from dubito.posteriors.bootstrap import Bootstrap
from dubito.posteriors.concrete import Concrete
from dubito.posteriors.distill import Distilled
from dubito.posteriors.dropout import Dropout
from dubito.posteriors.ensemble import Ensemble
from dubito.posteriors.hmc import Hamiltonian
from dubito.posteriors.laplace import Laplace
from dubito.posteriors.latent import LatentDraws
from dubito.posteriors.point import PointEstimate
from dubito.posteriors.sgld import Langevin
from dubito.posteriors.swag import SWAG
from dubito.posteriors.tta import Augmented

POSTERIORS: dict[str, type[Posterior]] = {
    each.name: each
    for each in (
        Dropout,
        Concrete,
        Ensemble,
        Bootstrap,
        Langevin,
        SWAG,
        BayesByBackprop,
        Laplace,
        Distilled,
        Augmented,
        Hamiltonian,
        LatentDraws,
        Auto,
        PointEstimate,
    )
}
