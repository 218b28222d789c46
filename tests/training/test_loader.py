import gc
import json
import pickle
import threading
from itertools import islice, product

import numpy as np
import psutil
import pyarrow as pa
import pytest

import chipmill
from chipmill import InputError, Loader, WorkError
from chipmill import transforms as T
from chipmill.model.schema import Field
from chipmill.training.order import Order
from support.stores import write_store

PIXELS = np.random.default_rng(0).random((103, 6, 6, 4), np.float32)
STATUS = np.zeros(103, np.uint8)
STATUS[[3, 10, 20, 30, 40, 50]] = [1, 2, 3, 4, 5, 6]
USABLE = np.flatnonzero(STATUS < 2)
RANDOM = [T.Flip(), T.Rot90(), T.Crop(4)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("loader") / "s.zarr"
    return write_store(path, {"tensors": PIXELS}, columns={"status": STATUS}, shard_rows=10)


def joined(batches, name="seq"):
    return np.concatenate([batch[name] for batch in batches])


def test_batches_hold_the_stored_pixels_of_every_row_that_has_some(store):
    loader = Loader(store.path, 16)
    batches = list(loader)
    assert [len(batch["seq"]) for batch in batches] == [16] * 6 + [2]
    assert (len(loader), loader.num_samples) == (7, 98)
    assert np.array_equal(joined(batches), USABLE)
    assert np.array_equal(joined(batches, "tensors"), PIXELS[USABLE])


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_every_dtype_and_band_count_arrives_exactly(tmp_path, layout):
    kinds = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
    values = np.random.default_rng(1).uniform(-100, 100, (5, 3, 7, 13))
    data = {
        f"{kind}_{bands}": (np.abs(values) if kind[0] == "u" else values)[..., :bands].astype(kind)
        for kind, bands in product(kinds, (1, 3, 4, 12, 13))
    }
    made = write_store(tmp_path / "s", data)
    axes = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    for flip, convert in product((0, 1), (False, True)):
        steps = [T.Flip(horizontal=flip, vertical=flip)] + [T.Normalize(3, 7)] * convert
        [batch] = Loader(made, transforms=steps, layout=layout)
        for name, pixels in data.items():
            expected = pixels[:, ::-1, ::-1] if flip else pixels
            expected = (expected.astype("f4") - 3) / 7 if convert else expected
            np.testing.assert_array_equal(batch[name], expected.transpose(axes), name, strict=True)
            assert batch[name].flags.c_contiguous and batch[name].flags.writeable


def test_the_shuffle_is_global_and_follows_from_seed_and_epoch(store):
    loader = Loader(store, 16, shuffle=True, seed=5)
    first, second = joined(loader), joined(loader)
    assert sorted(first) == sorted(second) == list(USABLE)
    assert not np.array_equal(first, second)
    assert len(set(first[:16] // 10)) > 5
    loader.set_epoch(0)
    assert np.array_equal(joined(loader), first)
    assert not np.array_equal(joined(Loader(store, 16, shuffle=True, seed=6)), first)


def test_a_pass_that_is_counted_out_moves_on_but_a_peek_does_not(store):
    loader = Loader(store, 16, shuffle=True)
    peek = next(iter(loader))["seq"]
    first = joined(islice(loader, len(loader)))
    assert np.array_equal(first[:16], peek)
    assert not np.array_equal(joined(loader), first)
    assert loader.epoch == 2


def test_threads_batch_size_and_rank_never_change_a_sample(store):
    def samples(**options):
        loader = Loader(store, transforms=RANDOM, shuffle=True, **options)
        return {s: x.tobytes() for b in loader for s, x in zip(b["seq"], b["tensors"], strict=True)}

    expected = samples(batch_size=16, threads=0)
    assert samples(batch_size=3, threads=4) == expected
    assert samples(batch_size=16, max_resident_bytes=0) == expected
    assert samples(rank=0, world_size=2) | samples(rank=1, world_size=2) == expected


@pytest.mark.parametrize("stop", [0, 1, 9, 20])
def test_a_saved_state_resumes_exactly(store, stop):
    def make():
        return Loader(store, 5, transforms=RANDOM, shuffle=True, threads=2)

    whole, first, second = make(), make(), make()
    whole.set_epoch(3)
    first.set_epoch(3)
    got = list(islice(first, stop))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    second.set_epoch(3)
    got += [*second, *second]
    expected = [*whole, *whole]
    assert np.array_equal(joined(got), joined(expected))
    assert np.array_equal(joined(got, "tensors"), joined(expected, "tensors"))


def test_a_state_from_another_loader_is_refused(store):
    state = Loader(store, 5).state_dict()
    with pytest.raises(InputError, match="batch_size was 5 and is 6"):
        Loader(store, 6).load_state_dict(state)
    with pytest.raises(InputError, match="selection was 98 rows"):
        Loader(store, 5, rows=[1, 2]).load_state_dict(state)


def test_ranks_get_equally_many_batches_and_each_row_once_whenever_that_is_possible():
    for total, size, world in product(range(1, 30), range(1, 6), range(1, 6)):
        orders = [
            Order(batch_size=size, shuffle=True, seed=0, rank=r, world_size=world, drop_last=False)
            for r in range(world)
        ]
        if not any(steps * world <= total <= steps * world * size for steps in range(1, 30)):
            with pytest.raises(InputError, match="drop_last"):
                orders[0].bounds(total)
            continue
        parts = [np.split(o.rows(np.arange(total), 0), o.bounds(total)[1:])[:-1] for o in orders]
        assert len({len(batches) for batches in parts}) == 1
        assert all(1 <= len(batch) <= size for batches in parts for batch in batches)
        assert sorted(row for batches in parts for b in batches for row in b) == list(range(total))


def test_drop_last_leaves_only_full_batches(store):
    for rank in range(3):
        loader = Loader(store, 11, rank=rank, world_size=3, drop_last=True)
        assert [len(batch["seq"]) for batch in loader] == [11] * len(loader) == [11, 11]
        assert loader.num_rank_samples == 22
    with pytest.raises(InputError, match="drop_last"):
        Loader(store, 99, drop_last=True)


def test_replicate_gives_every_rank_the_whole_split_in_order(store):
    assert np.array_equal(joined(Loader(store, 8, rank=1, world_size=2, replicate=True)), USABLE)


def test_rows_narrow_the_selection_and_keep_their_order(store):
    assert list(joined(Loader(store, rows=[9, 10, 2]))) == [9, 2]
    assert list(joined(Loader(store, rows=store.rows.status == "partial"))) == [3]


def test_kept_batches_and_views_of_them_are_never_overwritten(tmp_path):
    pixels = np.random.default_rng(2).random((48, 256, 256, 2), np.float32)
    loader = Loader(write_store(tmp_path / "s", {"x": pixels}), 4, shuffle=True, threads=2)
    kept = [(batch["seq"][1], batch["x"][1, ::2]) for batch in loader][::3]
    for _ in range(3):
        for batch in loader:
            batch["x"][:] = -1
    assert all(np.array_equal(view, pixels[seq, ::2]) for seq, view in kept)


@pytest.mark.skipif(not psutil.LINUX, reason="other systems count mapped pages differently")
def test_a_store_beyond_the_budget_does_not_stay_resident(tmp_path):
    made = write_store(tmp_path / "s", {"x": np.ones((4000, 32, 32, 4), np.float32)})

    def resident(**options):
        loader = Loader(made, 64, shuffle=True, **options)
        assert sum(batch["x"][:, 0, 0, 0].sum() for batch in loader) == 4000
        return sum(m.rss for m in psutil.Process().memory_maps() if str(made.path) in m.path)

    assert resident(max_resident_bytes=2**20) < 2**20
    assert resident() > 60e6


def test_leaving_a_pass_early_ends_its_threads(store):
    before = set(threading.enumerate())
    next(iter(Loader(store, 1, threads=3)))
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_a_pickle_is_small_and_gives_the_same_batches(tmp_path):
    made = write_store(tmp_path / "s", {"tensors": np.tile(PIXELS, (50, 1, 1, 1))})
    chipmill.split(made)
    loader = Loader(made, split="train", shuffle=True, transforms=RANDOM)
    loader.set_epoch(4)
    saved = pickle.dumps(loader)
    assert len(saved) < 2000
    assert np.array_equal(joined(pickle.loads(saved), "tensors"), joined(loader, "tensors"))
    chipmill.split(made, seed=1)
    with pytest.raises(WorkError, match="changed after this loader"):
        pickle.loads(saved)


def test_text_labels_become_numbers_or_class_ids(tmp_path):
    table = {
        "cover": ["wood", " crop", "", "wood", "town"],
        "count": ["3", "+4", "-5", "12345678901", ""],
        "price": ["1.5", "NA", "2e3", "4", "5"],
        "code": ["007", "7", "010", "7", "7"],
        "status": [True, False, True, True, False],
        "lists": pa.array([[1]] * 5),
    }
    status = np.array([0, 0, 0, 0, 3], np.uint8)
    made = write_store(tmp_path / "s", {"x": PIXELS[:5]}, table=table, columns={"status": status})
    loader = Loader(made, labels=["cover", "count", "price", "code", "status_input"])
    [batch] = loader
    assert loader.classes == {"cover": ["crop", "town", "wood"], "code": ["007", "010", "7"]}
    assert batch["cover"].tolist() == [2, 0, -1, 2]
    assert batch["count"].tolist() == [3, 4, -5, 12345678901]
    assert batch["status_input"].tolist() == [1, 0, 1, 1]
    np.testing.assert_array_equal(batch["price"], np.float32([1.5, np.nan, 2000, 4]), strict=True)
    with pytest.raises(InputError, match="neither a number nor a class"):
        Loader(made, labels="lists")


def test_a_dataset_brings_its_labels_and_shapes_without_a_batch(tmp_path):
    hot = np.eye(3, dtype=np.uint8)
    made = write_store(
        tmp_path / "s",
        {"image": [np.full((2 + n, 4, 3), n, np.uint8) for n in range(3)], "hot": hot},
        fields=[
            Field(name="image", dtype="uint8", shape=(None, 4, 3)),
            Field(name="hot", dtype="uint8", shape=(3,), role="data"),
        ],
        columns={"label": np.int32([1, 0, 1])},
        attributes={"classes": {"label": ["a", "b"], "hot": ["x", "y", "z"]}},
        shard_rows=2,
    )
    loader = Loader(made, layout="NCHW")
    assert loader.shapes == {"image": (3, None, None), "hot": (3,), "label": (), "seq": ()}
    assert loader.classes == {"label": ["a", "b"], "hot": ["x", "y", "z"]}
    assert loader.dtypes["label"] == np.int64
    [batch] = loader
    assert [(x.shape, x.max()) for x in batch["image"]] == [((3, 2 + n, 4), n) for n in range(3)]
    assert np.array_equal(batch["hot"], hot) and batch["label"].tolist() == [1, 0, 1]
    assert set(Loader(made, fields="image", labels="hot").shapes) == {"image", "hot", "seq"}


def test_a_damaged_index_of_a_ragged_field_is_refused(tmp_path):
    made = write_store(tmp_path / "s", {"x": [np.ones((n, 2, 1), np.uint8) for n in (1, 2)]})
    with next((made.path / "x" / "index").glob("c.*")).open("r+b") as file:
        file.write(np.int64(10**9).tobytes())
    with pytest.raises(WorkError, match="damaged"):
        Loader(made.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"rank": 2, "world_size": 2}, "counts from 0"),
        ({"split": "train"}, "chipmill split"),
        ({"split": "training"}, "train, val, test"),
        ({"fields": "image"}, "It has: tensors"),
        ({"labels": "cover"}, "no column 'cover'"),
        ({"layout": "CHW"}, "NCHW"),
        ({"rows": [103]}, "out of range"),
        ({"rows": [10]}, "None of `rows` has pixels"),
        ({"transforms": [T.Flip]}, r"Write Flip\(\)"),
        ({"transforms": [T.Crop(7)]}, "SEQ 0 is 6×6, too small"),
        ({"transforms": [lambda sample: None]}, "Return the sample"),
    ],
)
def test_mistakes_are_named_before_the_first_batch(store, options, message):
    with pytest.raises(InputError, match=message):
        Loader(store, **options)


def test_an_error_in_a_thread_reaches_the_caller(store):
    def fail(sample):
        return sample if sample["seq"] != 60 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        list(Loader(store, 8, transforms=[fail], threads=2))
