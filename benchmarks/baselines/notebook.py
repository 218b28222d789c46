"""The notebook's method on NumPy: whole bands, np.percentile, fancy indexing, a compressed .npz.

It is leaner than the notebook: it holds one band at a time, and scales chips instead of bands.
GDAL has its defaults, under which it decodes JPEG 2000 on every core.
"""

import job
import numpy as np
import rasterio

tiles, tensors, out = job.start()
for tile in tiles:
    with rasterio.open(tile.files["SCL"]) as dataset:
        mask = job.vegetation(dataset.read(1))
    for number, band in enumerate(job.BANDS):
        with rasterio.open(tile.files[band]) as dataset:
            pixels = dataset.read(1)
        tensors[tile.seq, :, :, number] = job.scaled_chips(tile, band, pixels, mask)
np.savez_compressed(out, tensors=tensors)
