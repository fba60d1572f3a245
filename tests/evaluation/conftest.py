import pytest

from dubito.evaluation.comparison import Comparison


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a small report's time."""
    monkeypatch.setattr(Comparison, "figures", lambda self: [])
