"""odc-stac with its cloud defaults: a lazy load of each chip, all computed on 32 threads."""

import dask
import framed
import numpy as np
import odc.stac
import pystac
from odc.geo.geobox import GeoBox

odc.stac.configure_rio(cloud_defaults=True)
seq, west, north = framed.corners(16)
lazy = {}
for item in pystac.ItemCollection.from_file(str(framed.folder)):
    _, _, left, _, _, top = item.properties["proj:transform"]
    for n in np.flatnonzero(
        (west >= left) & (west < left + 40_960) & (north <= top) & (north > top - 40_960)
    ):
        box = GeoBox.from_bbox(
            (west[n], north[n] - 160, west[n] + 160, north[n]), framed.CRS, resolution=10
        )
        cube = odc.stac.load([item], framed.BANDS, geobox=box, chunks={})
        lazy[seq[n]] = [cube[band].data for band in framed.BANDS]
chips = dask.compute([lazy[row] for row in sorted(lazy)], scheduler="threads", num_workers=32)[0]
np.savez(framed.out, tensors=np.moveaxis(np.array(chips)[:, :, 0], 1, -1))
