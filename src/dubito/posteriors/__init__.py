"""What varies between draws: one method a file."""

from dubito.core.protocols import Posterior
from dubito.posteriors.dropout import Dropout
from dubito.posteriors.point import PointEstimate

POSTERIORS: dict[str, type[Posterior]] = {Dropout.name: Dropout, PointEstimate.name: PointEstimate}
