"""TorchGeo: raw chips in block order, through a DataLoader with a worker on each core.

It has no masked percentile, so it cuts raw chips whatever the case, and only the first `MOST`
in block order. Those share blocks as much as all the points do.
"""

import os

import job
import numpy as np
import rasterio
import torch
from torchgeo.datasets import RasterDataset

MOST = 4000


class Bands(RasterDataset):
    filename_glob = "T*_B04_10m.*"
    filename_regex = r"^T\w{5}_(?P<date>\d{8}T\d{6})_(?P<band>B\d\d)_10m"
    date_format = "%Y%m%dT%H%M%S"
    separate_files = True
    all_bands = job.BANDS


def cut(tile: job.Tile, count: int) -> np.ndarray:
    dataset = Bands(tile.files["B04"].parent, cache=True)
    with rasterio.open(tile.files["B04"]) as file:
        wests, norths = file.transform * (tile.cols[:count], tile.rows[:count])
    side = job.SIZE * 10
    boxes = [
        (slice(west, west + side), slice(north - side, north))
        for west, north in zip(wests, norths, strict=True)
    ]
    cores = len(os.sched_getaffinity(0))
    # One stretch of blocks for each worker, so that few blocks are decoded by two.
    loader = torch.utils.data.DataLoader(
        dataset,
        sampler=boxes,
        batch_size=-(-len(boxes) // cores),
        num_workers=cores,
        collate_fn=lambda samples: torch.stack([sample["image"] for sample in samples]),
    )
    return torch.cat(list(loader)).permute(0, 2, 3, 1).numpy().astype(np.uint16)


tiles, _, out = job.start()
share = MOST // len(tiles)
np.savez(
    out,
    tensors=np.concatenate([cut(tile, share) for tile in tiles]),
    seq=np.concatenate([tile.seq[:share] for tile in tiles]),
)
