import os
import pickle

import numpy as np
import psutil
import pytest

from chipmill import InputError, Loader
from chipmill import transforms as T
from chipmill.model.schema import Field
from support.stores import write_store


@pytest.fixture
def store(tmp_path):
    rng = np.random.default_rng(0)
    data = {"image": rng.random((100, 4, 4, 1), "f4")}
    data["cover"] = rng.choice(np.uint8([10, 95, 20, 255]), (100, 4, 4, 1))
    fields = [
        Field(name="image", dtype="float32", shape=(4, 4, 1)),
        Field(name="cover", dtype="uint8", shape=(4, 4, 1), role="mask", nodata=255),
    ]
    table = {"code": ["110"] * 80 + ["9"] * 15 + ["30"] * 4 + [""], "height": np.arange(100) / 3}
    return write_store(tmp_path / "s", data, fields=fields, table=table, shard_rows=2)


def seqs(loader, batches=None):
    return [
        seq for _, batch in zip(range(batches or 999), loader, strict=False) for seq in batch["seq"]
    ]


def set_variables(monkeypatch, text):
    for assignment in text.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "variables",
    [
        "RANK={} WORLD_SIZE=3",
        "RANK={} WORLD_SIZE=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=3",
        "PMI_RANK={} PMI_SIZE=3",
        "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=3 WORLD_SIZE=3",
    ],
)
def test_ranks_share_out_the_rows_by_default(store, monkeypatch, variables):
    early, shares = Loader(store, 8, shuffle=True), []
    for rank in range(3):
        set_variables(monkeypatch, variables.format(rank))
        shares.append(seqs(loader := Loader(store, 8, shuffle=True)))
        assert (loader.rank, loader.world_size, len(loader)) == (rank, 3, 5)
        assert loader.state_dict()["world_size"] == 3
        assert seqs(pickle.loads(pickle.dumps(early))) == shares[-1]
        assert seqs(Loader(store, 8, shuffle=True, world_size=3)) == shares[-1]
    assert sorted(seq for share in shares for seq in share) == list(range(100))
    for whole in (Loader(store, world_size=1), Loader(store, replicate=True)):
        assert seqs(whole) == list(range(100))
    assert seqs(Loader(store, rank=1, world_size=2)) == list(range(1, 100, 2))


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_NPROCS=4",
        "SLURM_PROCID=0 SLURM_NTASKS=4 WORLD_SIZE=4",
        "SLURM_PROCID=0 SLURM_ARRAY_TASK_ID=2 SLURM_ARRAY_TASK_COUNT=4",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1",
    ],
    ids=["sbatch", "exported", "array", "interactive"],
)
def test_a_lone_process_in_an_allocation_gets_every_row(store, monkeypatch, variables):
    set_variables(monkeypatch, variables)
    monkeypatch.setattr(os, "isatty", lambda descriptor: "PTY" in variables)
    assert seqs(Loader(store)) == list(range(100))


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ("RANK=3 WORLD_SIZE=3", {}, "WORLD_SIZE is '3' and RANK is '3'"),
        ("", {"world_size": 2}, "only world_size=2, but this process is rank 0 of 1"),
        ("RANK=1 WORLD_SIZE=2", {"rank": 0}, "only rank=0, but this process is rank 1 of 2"),
        ("RANK=1 WORLD_SIZE=2", {"rows": [4]}, "replicate=True"),
    ],
)
def test_ranks_that_cannot_be_right_are_refused(store, monkeypatch, variables, options, message):
    set_variables(monkeypatch, variables)
    with pytest.raises(InputError, match=message):
        seqs(Loader(store, **options))


def test_a_pass_that_is_left_moves_on_but_a_look_does_not(store):
    loader = Loader(store, 10, shuffle=True)
    epochs = [seqs(loader) for _ in range(4)]
    loader.set_epoch(0)
    assert [seqs(loader, 3) for _ in range(3)] == [epoch[:30] for epoch in epochs[:3]]
    loader.set_epoch(0)
    assert (seqs(loader, 1), seqs(loader)) == (epochs[0][:10], epochs[0])
    assert len({tuple(seqs(loader, 1)) for _ in range(6)}) == 3


def test_balance_is_exact_whatever_the_ranks_and_a_repeat_is_augmented_anew(store, caplog):
    options = {"balance": "code", "categorical": "code", "shuffle": True, "transforms": T.Crop(2)}
    loader = Loader(store, 99, **options)
    (first,), (second,) = loader, loader
    assert (
        loader.classes["code"] == ["9", "30", "110"] and "1 row with an empty code" in caplog.text
    )
    assert np.bincount(first["code"]).tolist() == [33, 33, 33]
    counts = np.bincount(first["seq"], minlength=100)
    assert [set(part) for part in np.split(counts, [80, 95, 99])] == [{0, 1}, {2, 3}, {8, 9}, {0}]
    assert set(first["seq"]) != set(second["seq"])
    assert len(np.unique(first["image"][first["seq"] == 95], axis=0)) > 2
    for rank in range(3):
        (part,) = Loader(store, 33, rank=rank, world_size=3, **options)
        np.testing.assert_array_equal(part["image"], first["image"][rank::3])
    with pytest.raises(InputError, match="fractions"):
        Loader(store, balance="height")


def test_a_labels_codes_become_ids(store):
    loader = Loader(store, categorical="cover", layout="NCHW")
    (batch,) = loader
    assert loader.classes["cover"] == ["10", "20", "95"] and batch["cover"].dtype == np.int64
    codes = np.array([10, 20, 95, 255])[batch["cover"]]
    np.testing.assert_array_equal(codes[:, 0], store["cover"][..., 0])


def test_mapped_shards_hold_no_file_open(store):
    before, loader = psutil.Process().num_fds(), Loader(store, 7, shuffle=True)
    assert len(seqs(loader)) == 100 and psutil.Process().num_fds() < before + 5


def test_mapped_shards_start_where_a_huge_page_can(store):
    image = store["image"]
    shards = [image.shard(number) for number in range(image.layout.shards)]
    assert {shard.ctypes.data % 2**21 for shard in shards} == {0}
    np.testing.assert_array_equal(
        np.concatenate(shards), np.random.default_rng(0).random((100, 4, 4, 1), "f4")
    )


def test_a_look_keeps_a_position_that_was_loaded(store):
    loader = Loader(store, 10, shuffle=True)
    first = seqs(loader)
    loader.set_epoch(0)
    seqs(loader, 3)
    state = loader.state_dict()
    for _ in range(2):
        loader.load_state_dict(state)
        assert seqs(loader, 1) == first[30:40]
    assert seqs(loader) == first[30:]


def test_balance_gives_every_rank_every_class_without_shuffle(store):
    for rank in range(3):
        (batch,) = Loader(store, balance="code", categorical="code", rank=rank, world_size=3)
        assert set(batch["code"]) == {0, 1, 2}
