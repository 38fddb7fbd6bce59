import pytest
from hypothesis import HealthCheck, settings

from fastopt.system import threads

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def many_threads(monkeypatch):
    """Allow more threads than this machine has cores."""
    monkeypatch.setattr(threads, "limit", 16)
