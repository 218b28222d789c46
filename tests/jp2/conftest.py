import pytest

from chipmill.rasters.jp2 import thinning


@pytest.fixture
def always_thin(monkeypatch):
    """Leave out what is not needed even in tiles so small that decoding all of it is quicker."""
    monkeypatch.setattr(thinning, "_ENTRY_COST", 0)
