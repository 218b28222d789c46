"""TorchGeo: the first chips in block order, through a DataLoader with a worker on each core."""

import framed
import numpy as np
import torch
from pyproj import CRS
from torchgeo.datasets import RasterDataset


class Heights(RasterDataset):
    filename_glob = "dem.tif"


class Cover(RasterDataset):
    filename_glob = "cover.tif"
    is_image = False


seq, west, north = (each[: framed.SUBSET] for each in framed.corners(32))
grid = {"crs": CRS(framed.CRS), "res": (10, 10), "cache": True}
loader = torch.utils.data.DataLoader(
    Heights(framed.folder, **grid) & Cover(framed.folder, **grid),
    sampler=[(slice(x, x + 320), slice(y - 320, y)) for x, y in zip(west, north, strict=True)],
    batch_size=-(-len(seq) // framed.CORES),
    num_workers=framed.CORES,
    collate_fn=lambda samples: [
        torch.stack([s[key] for s in samples]) for key in ("image", "mask")
    ],
)
dem, cover = (torch.cat(each).reshape(-1, 32, 32).numpy() for each in zip(*loader, strict=True))
np.savez(framed.out, seq=seq, dem=dem, cover=cover)
