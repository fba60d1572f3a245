from dubito.tasks.objectives.base import Objective


class ValueObjective(Objective):
    pass
