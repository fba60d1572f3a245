from dubito.tasks.views.base import View


class ObjectView(View):
    pass
