import pytest

from chipmill.formats.jp2 import tiles


@pytest.fixture
def always_thin(monkeypatch):
    """Leave out what is not needed even in tiles so small that decoding all of it is quicker."""
    monkeypatch.setattr(tiles, "_ENTRY_COST", 0)
