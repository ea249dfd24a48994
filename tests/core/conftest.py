import pytest


@pytest.fixture(autouse=True)
def enable_lookahead_in_small_batches(monkeypatch):
    monkeypatch.setattr("kvcompact.core.scheduler.REQUESTS_PER_LOOKAHEAD_PAGE", 2)
