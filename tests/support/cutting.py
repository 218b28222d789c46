import itertools

import pandas as pd
import pytest

import chipmill


@pytest.fixture
def cut(tmp_path, client):
    """Cut some positions, or a table or an area, into a new store."""
    numbers = itertools.count()

    def run(x=None, y=None, crs=None, points=None, out=None, scenes=None, **settings):
        if x is not None:
            points, crs = pd.DataFrame({"x": x, "y": y}), crs or "EPSG:32630"
        out = out or tmp_path / f"{next(numbers)}.zarr"
        return chipmill.extract(points, scenes, out, crs=crs, client=client, **settings)

    return run
