"""Shuffled, flipped batches of 256: chipmill's loader beside hand-written ones.

Needs the torch, tensorflow and dali extras.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import chipmill
from benchmarks.rates import Epochs, Source, rates
from benchmarks.tables import machine
from chipmill.model.arrays import Array

BATCH = 256
CORES = len(os.sched_getaffinity(0))
SHAPES = (200_000, 16, 16, 4), (3072, 120, 120, 12)


def _mapped(folder: Path) -> Array:
    return np.asarray(np.load(folder / "data.npy", mmap_mode="r"))


def _batches(count: int) -> list[Array]:
    return np.split(np.random.default_rng().permutation(count), range(BATCH, count, BATCH))


def ours(folder: Path, threads: int | None = None) -> Epochs:
    flip = chipmill.transforms.Flip()
    loader = chipmill.Loader(folder / "data.zarr", shuffle=True, transforms=flip, threads=threads)
    return lambda: ((batch["tensors"], batch["seq"]) for batch in loader)


def floor(folder: Path) -> Epochs:
    data = _mapped(folder)
    return lambda: ((np.take(data, rows, axis=0), rows) for rows in _batches(len(data)))


def _flipped(data: Array, rows: Array) -> tuple[Array, Array]:
    images = np.take(data, rows, axis=0)
    down, across = np.random.random((2, len(rows))) < 0.5
    images[down] = images[down, ::-1]
    images[across] = images[across, :, ::-1]
    return images, rows


def with_numpy(folder: Path, threaded: bool = False) -> Epochs:
    data, each = _mapped(folder), ThreadPoolExecutor(CORES).map if threaded else map
    return lambda: each(partial(_flipped, data), _batches(len(data)))


def with_torch(folder: Path, whole: bool, workers: int) -> Epochs:
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    data = _mapped(folder)

    class Batches:
        def __getitem__(self, rows: list[int]) -> tuple[Any, Any]:
            images = torch.from_numpy(np.take(data, rows, axis=0))
            for axis in (1, 2):
                chosen = torch.rand(len(rows)) < 0.5
                images[chosen] = images[chosen].flip(axis)
            return images, torch.tensor(rows)

    class Samples:
        def __getitem__(self, row: int) -> tuple[Any, int]:
            down, across = np.random.random(2) < 0.5
            image = data[row, :: -1 if down else 1, :: -1 if across else 1]
            return torch.from_numpy(image.copy()), row

    order = BatchSampler(RandomSampler(range(len(data))), BATCH, drop_last=False)
    options = {"sampler": order, "batch_size": None} if whole else {"batch_sampler": order}
    if workers:
        options |= {"persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Batches() if whole else Samples(), num_workers=workers, **options)
    return loader.__iter__


def with_tensorflow(folder: Path) -> Epochs:
    import tensorflow as tf

    shape = _mapped(folder).shape[1:]
    features = {
        "tensors": tf.io.FixedLenFeature([], tf.string),
        "seq": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(records: Any) -> tuple[Any, Any]:
        batch = tf.io.parse_example(records, features)
        images = tf.reshape(tf.io.decode_raw(batch["tensors"], tf.float32), (-1, *shape))
        return tf.image.random_flip_up_down(tf.image.random_flip_left_right(images)), batch["seq"]

    files = tf.data.Dataset.list_files(str(folder / "records" / "*.tfrecords"))
    records = tf.data.TFRecordDataset(files, num_parallel_reads=CORES).shuffle(4 * BATCH)
    return records.batch(BATCH).map(parse, CORES).prefetch(2).__iter__


def with_dali(folder: Path) -> Epochs:
    from nvidia.dali import fn, pipeline_def

    data = _mapped(folder)

    def source() -> Iterator[tuple[list[Array], Array]]:
        for rows in _batches(len(data)):
            yield [data[row] for row in rows], rows[:, None]

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def flipped() -> tuple[Any, Any]:
        images, rows = fn.external_source(source, 2, cycle="quiet", layout=["HWC", ""])
        draws = {"horizontal": fn.random.coin_flip(), "vertical": fn.random.coin_flip()}
        return fn.flip(images, **draws), rows

    pipeline = flipped()

    def epoch() -> Iterator[tuple[Any, Any]]:
        for _ in range(0, len(data), BATCH):
            images, rows = pipeline.run()
            yield images, rows.as_array()[:, 0]

    return epoch


FLOOR = "`np.take` alone, without flips"
WHOLE: dict[str, Source] = {
    "NumPy, whole batches": with_numpy,
    "NumPy, whole batches, a thread on each core": partial(with_numpy, threaded=True),
    "torch, whole batches": partial(with_torch, whole=True, workers=0),
    "torch, whole batches, a worker on each core": partial(with_torch, whole=True, workers=CORES),
}
SOURCES: dict[str, Source] = {
    "chipmill": ours,
    "chipmill, `threads=0`": partial(ours, threads=0),
    **WHOLE,
    "torch, by sample": partial(with_torch, whole=False, workers=0),
    "torch, by sample, a worker on each core": partial(with_torch, whole=False, workers=CORES),
    "tf.data over TFRecords": with_tensorflow,
    "DALI external source, on the CPU": with_dali,
    FLOOR: floor,
}


def check(folder: Path, epochs: Epochs) -> None:
    """Require each row once, and the first image of each batch to be a flip of its row."""
    data, seen = _mapped(folder), []
    for images, rows in epochs():
        seen.append(np.array(rows))
        found, image = np.asarray(images[0]), data[seen[-1][0]]
        if not any(np.array_equal(found, np.flip(image, axes)) for axes in ((), 0, 1, (0, 1))):
            raise SystemExit("An image is not its row's.")
    if not np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(data))):
        raise SystemExit("An epoch does not hold each row once.")


def _write(folder: Path, shape: tuple[int, ...]) -> None:
    data = np.lib.format.open_memmap(folder / "data.npy", "w+", np.float32, shape)
    np.random.default_rng(0).random(dtype=np.float32, out=data)
    store = chipmill.import_dataset("npz", folder / "data.npy", folder / "data.zarr")
    chipmill.export(store, folder / "records", format="tfrecord")
    os.sync()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loader", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, columns = parser.parse_args().rounds, []
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as name:
            _write(Path(name), shape)
            columns.append(rates(SOURCES, check, Path(name), rounds))
    titles = (f"{shape[0]:,} of {'×'.join(map(str, shape[1:]))}" for shape in SHAPES)
    print(f"{machine()}\n\n| Samples a second | {' | '.join(titles)} |\n| --- | --- | --- |")
    for name in SOURCES:
        print(f"| {name} | {' | '.join(f'{found[name]:,.0f}' for found in columns)} |")
    ratios = (f"{found['chipmill'] / max(map(found.get, WHOLE)):.2f}×" for found in columns)
    print(f"| chipmill over the best of whole batches | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
