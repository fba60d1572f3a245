"""Neural processes: models that learn a family of functions, and predict a new one from a few of its points."""

from dubito.neural_processes.episodes import Episode, function_episodes, image_episodes
from dubito.neural_processes.process import NeuralProcess

__all__ = ["Episode", "NeuralProcess", "function_episodes", "image_episodes"]
