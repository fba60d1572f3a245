from dubito.tasks.views.base import View


class ClassView(View):
    pass
