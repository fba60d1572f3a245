from dubito.tasks.judges.base import Judge


class ObjectJudge(Judge):
    pass
