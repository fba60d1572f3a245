from dubito.tasks.judges.base import Judge


class ValueJudge(Judge):
    pass
