from dubito.tasks.objectives.base import Objective


class ObjectObjective(Objective):
    pass
