"""rasterio windows on 32 threads, a file at a time on each, with GDAL's settings for the cloud."""

import json
from concurrent.futures import ThreadPoolExecutor

import framed
import numpy as np
import rasterio

CLOUD = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    "CPL_VSIL_CURL_ALLOWED_EXTENSIONS": ".tif",
    "GDAL_HTTP_MERGE_CONSECUTIVE_RANGES": "YES",
    "GDAL_HTTP_MULTIPLEX": "YES",
    "GDAL_INGESTED_BYTES_AT_OPEN": 32768,
    "VSI_CACHE": "TRUE",
}
seq, west, north = framed.corners(16)
tensors = np.zeros((len(seq), 16, 16, 4), np.uint16)


def cut(job: tuple[dict, int]) -> None:
    item, channel = job
    with (
        rasterio.Env(**CLOUD),
        rasterio.open(item["assets"][framed.BANDS[channel]]["href"]) as file,
    ):
        rows, cols = (
            ((file.bounds.top - north) / 10).astype(int),
            ((west - file.bounds.left) / 10).astype(int),
        )
        for n in np.flatnonzero(
            (rows >= 0) & (rows < file.height) & (cols >= 0) & (cols < file.width)
        ):
            window = (rows[n], rows[n] + 16), (cols[n], cols[n] + 16)
            tensors[seq[n], :, :, channel] = file.read(1, window=window)


items = json.loads(framed.folder.read_text())["features"]
with ThreadPoolExecutor(32) as pool:
    list(pool.map(cut, [(item, channel) for item in items for channel in range(4)]))
np.savez(framed.out, tensors=tensors)
