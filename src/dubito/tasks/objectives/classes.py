from dubito.tasks.objectives.base import Objective


class ClassObjective(Objective):
    pass
