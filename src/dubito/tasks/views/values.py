from dubito.tasks.views.base import View


class ValueView(View):
    pass
