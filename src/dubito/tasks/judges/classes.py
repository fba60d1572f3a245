from dubito.tasks.judges.base import Judge


class ClassJudge(Judge):
    pass
