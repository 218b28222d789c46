import itertools

import pytest

import chipmill
from chipmill.io.blocks import BlockReader
from support.tiles import notebook_job, write_csv


@pytest.fixture
def job(tmp_path):
    return notebook_job(tmp_path)


@pytest.fixture
def where(client):
    """The settings that say where `extract` runs."""
    return {"client": client}


@pytest.fixture
def extract(tmp_path, where):
    """Run the job on some positions and the scenes in `tmp_path / "scenes"`, into a new store."""
    numbers = itertools.count()

    def run(x, y, crs="EPSG:32630", seq=None, scenes=tmp_path / "scenes", **settings):
        number = next(numbers)
        columns = {"x": x, "y": y} | ({} if seq is None else {"SEQ": seq})
        table = write_csv(tmp_path / f"{number}.csv", **columns)
        out = tmp_path / f"{number}.zarr"
        return chipmill.extract(table, scenes, out, crs=crs, **where, **settings)

    return run


@pytest.fixture
def reads(monkeypatch):
    """The (file name, window) of each block that is decoded."""
    seen, fetch = [], BlockReader.fetch

    def recording(self, request):
        seen.append((self.raster.file.location.rpartition("/")[2], request.window))
        return fetch(self, request)

    monkeypatch.setattr(BlockReader, "fetch", recording)
    return seen
