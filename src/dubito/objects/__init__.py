"""What can be done with predicted objects: proofreading, scene context, and finding those never seen."""

from dubito.objects.context import SceneCRF, cooccurrence
from dubito.objects.open_set import Partition, open_set
from dubito.objects.proofreading import Doubt, instance_map, likely_mistakes, mask_entropy

__all__ = [
    "Doubt",
    "Partition",
    "SceneCRF",
    "cooccurrence",
    "instance_map",
    "likely_mistakes",
    "mask_entropy",
    "open_set",
]
