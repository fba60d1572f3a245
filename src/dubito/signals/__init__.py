"""Evidence about an error, beside the draws: one signal a file. The risk reads whichever a predictor has."""

from dubito.core.protocols import Signal
from dubito.signals.feature_probe import FeatureProbeLearner
from dubito.signals.learning import Learner
from dubito.signals.neighbourhood import Neighbourhood
from dubito.signals.novelty import NoveltyLearner

UNFITTED: tuple[Signal, ...] = (Neighbourhood(),)
"""The signals that every predictor starts with."""
LEARNERS: list[type[Learner]] = [NoveltyLearner, FeatureProbeLearner]
"""``fit`` shows each of them the training images' features, and adds the signal that it gives."""
