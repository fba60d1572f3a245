import pytest


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a small report's time."""
    from dubito.evaluation.comparison import Comparison
    from dubito.evaluation.objects import ObjectComparison

    for kind in (Comparison, ObjectComparison):
        monkeypatch.setattr(kind, "figures", lambda self: [])
