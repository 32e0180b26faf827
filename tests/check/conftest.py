import pytest

from tinygrad_mlp.check.handwritten import mending, verify
from tinygrad_mlp.check.repair import Repair


@pytest.fixture
def no_search(monkeypatch):
    """Leaves what the numbers alone show, as when no edit mends a slip."""
    monkeypatch.setattr(verify, "mend", lambda outcomes: ([], Repair()))


@pytest.fixture
def search(monkeypatch, no_search):
    """Turns the search on again, with time enough for the slowest machine."""
    monkeypatch.setattr(verify, "mend", mending.mend)
    monkeypatch.setattr(mending, "SECONDS", 30)
