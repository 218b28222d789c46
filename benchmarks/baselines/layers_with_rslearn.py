"""rslearn: a window for each of the first chips, then prepare, ingest and materialize."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import framed
import numpy as np
import rasterio
from rslearn.dataset import Dataset, Window
from rslearn.utils import Projection
from upath import UPath

LAYERS = {"dem": ("float32", "bilinear"), "cover": ("uint8", "nearest")}
seq, west, north = (each[: framed.SUBSET] for each in framed.corners(32))
with tempfile.TemporaryDirectory(dir=framed.out.parent) as root:
    layers = {}
    for name, (dtype, resampling) in LAYERS.items():
        (source := Path(root, name)).mkdir()
        (source / f"{name}.tif").symlink_to(framed.folder / f"{name}.tif")
        layers[name] = {
            "type": "raster",
            "band_sets": [{"dtype": dtype, "bands": ["B1"]}],
            "resampling_method": resampling,
            "data_source": {
                "class_path": "rslearn.data_sources.local_files.LocalFiles",
                "init_args": {"src_dir": source.as_uri()},
            },
        }
    Path(root, "config.json").write_text(json.dumps({"layers": layers}))
    storage, grid = (
        Dataset(UPath(root)).storage,
        Projection(rasterio.CRS.from_string(framed.CRS), 10, -10),
    )
    for row, left, top in zip(
        seq.tolist(), (west // 10).tolist(), (-north // 10).tolist(), strict=True
    ):
        bounds = int(left), int(top), int(left) + 32, int(top) + 32
        Window(storage, "all", str(row), grid, bounds, None).save()
    for step in "prepare", "ingest", "materialize":
        command = [Path(sys.executable).with_name("rslearn"), "dataset", step, "--root", root]
        subprocess.run([*command, "--workers", str(framed.CORES)], check=True)
    found = {name: [] for name in LAYERS}
    for name, row in ((name, row) for name in LAYERS for row in seq):
        with rasterio.open(f"{root}/windows/all/{row}/layers/{name}/B1/geotiff.tif") as file:
            found[name].append(file.read(1))
np.savez(framed.out, seq=seq, **found)
