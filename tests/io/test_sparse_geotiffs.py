"""Our GeoTIFF reader gives GDAL's values and GDAL's mask, also where a file leaves tiles out."""

import numpy as np
import pytest
import rasterio
import tifffile

from chipmill.io.blocks import BlockReader, Request, read_together, windows
from chipmill.model import codes
from chipmill.model.grid import CELL
from chipmill.model.layer import Layer
from chipmill.sources import Query, open_layer, source_at
from chipmill.sources.source import RASTER_RULES
from support.blocks import cut, some_cells
from support.server import serve

INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
TYPES = [*INTEGERS, "float32", "float64"]


def nodata_tags(dtype):
    if np.dtype(dtype).kind == "f":
        return [None, 0, -9999, 0.1, np.nan, -np.inf, float(np.finfo(dtype).min)]
    limits = np.iinfo(dtype)
    return [None, 0, 7, 7.5, limits.min, limits.min + 2, limits.max]


def write_sparse(path, random, dtype, nodata):
    """Write a random layout, and leave out its first tile or strip and many others."""
    count, height, width = random.integers(1, 4), *random.integers(40, 100, 2)
    options = {
        "blockysize": int(random.choice([16, 32])),
        "compress": random.choice(["deflate"] * 4 + ["lzw", "none"]),
        "interleave": random.choice(["band", "pixel"]),
        "endianness": random.choice(["little", "big"]),
    }
    if random.integers(3):
        options |= {"tiled": True, "blockxsize": int(random.choice([16, 48]))}
    if options["compress"] != "none":
        options["predictor"] = int(random.choice([1, 2, 3] if "float" in dtype else [1, 2]))
    pixels = random.integers(0, 100, (count, height, width)).astype(dtype)
    if nodata is not None:
        pixels[random.random(pixels.shape) < 0.1] = nodata
    place = {"crs": "EPSG:32630", "transform": rasterio.Affine(10, 0, 4e5, 0, -10, 6e6)}
    options |= place | {"dtype": dtype, "sparse_ok": True, "nodata": None if nodata is None else 1}
    with rasterio.open(path, "w", "GTiff", width, height, count, **options) as file:
        for _, window in list(file.block_windows())[1:]:
            for index in file.indexes:
                if random.random() < 0.6:
                    file.write(pixels[index - 1][window.toslices()], index, window)
    if nodata is not None:
        # rasterio would round a 64-bit integer to a double.
        with tifffile.TiffFile(path, mode="r+") as file:
            file.pages.first.tags["GDAL_NODATA"].overwrite(str(nodata))
    return path


def assert_as_gdal(path, location, random):
    with rasterio.open(path) as file:
        assert file.get_tag_item("BLOCK_OFFSET_0_0", "TIFF", 1) is None
        values = file.read()
        valid = (file.read_masks() > 0) & np.isfinite(values)
    query = Query(layer=Layer(name="a"), rules=RASTER_RULES)
    _, (scene,) = open_layer(source_at(location).products(query), query)
    raster, indexes = scene.bands[0].raster, tuple(band.raster.index for band in scene.bands)
    with BlockReader(raster) as reader:
        (window,) = windows(raster)
        for wanted in (None, some_cells(window, random, 3)):
            (bands,) = read_together([Request(reader, window, indexes, wanted)])
            inside = np.ones(values.shape[1:], bool)
            if wanted is not None:
                inside = cut(wanted.repeat(CELL, 0).repeat(CELL, 1), window)
            for ours, its_values, its_valid in zip(bands, values, valid, strict=True):
                np.testing.assert_array_equal((ours != 0)[inside], its_valid[inside])
                decoded = codes.decode(ours, raster.work_dtype)
                shown = inside & its_valid
                np.testing.assert_array_equal(decoded[shown], its_values[shown])


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", TYPES)
def test_a_sparse_file_reads_as_in_gdal(tmp_path, dtype):
    random = np.random.default_rng(TYPES.index(dtype))
    for number, nodata in enumerate(nodata_tags(dtype) * 3):
        path = write_sparse(tmp_path / f"{number}.tif", random, dtype, nodata)
        assert_as_gdal(path, str(path), random)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_a_remote_sparse_file_reads_as_in_gdal(tmp_path, dtype):
    random = np.random.default_rng(0)
    with serve(tmp_path) as server:
        for number, nodata in enumerate(nodata_tags(dtype)):
            path = write_sparse(tmp_path / f"{number}.tif", random, dtype, nodata)
            assert_as_gdal(path, server.url(path.name), random)
