import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from chipmill.errors import InputError, ModelError, Shortage
from support.models import applied, in_memory, tried

equal = np.testing.assert_array_equal


def test_a_function_gets_float32_with_channels_first(store):
    def model(batch):
        assert batch.dtype == np.float32 and batch.flags.c_contiguous
        return batch[:, :1] - batch[:, 1:]

    pixels = store["tensors"][:]
    equal(applied(model, store, batch_size=5), pixels[..., :1] - pixels[..., 1:], strict=True)


@pytest.mark.parametrize(
    ("layout", "axes"),
    [(None, (0, 1, 4, 2, 3)), ("NCTHW", (0, 4, 1, 2, 3)), ("NHWC", (0, 1, 2, 3, 4))],
)
def test_a_series_has_its_layout(series, layout, axes):
    found = applied(lambda batch: batch.reshape(len(batch), -1), series, layout=layout)
    pixels = series["tensors"][:].astype("f4")
    pixels[~pixels.any(axis=-1)] = np.nan
    equal(found, pixels.transpose(axes).reshape(12, -1), strict=True)


def test_a_model_with_channels_last_returns_them_last(store):
    equal(applied(lambda batch: batch, store, layout="NHWC"), store["tensors"][:])


def test_several_fields_come_as_a_dict(store):
    found = applied(lambda x: x["tensors"] + x["dem"], store, fields=("tensors", "dem"))
    equal(found, store["tensors"][:] + store["dem"][:])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: {"aux": 0 * x, "out": x},
        lambda x: {"anything": x},
        lambda x: SimpleNamespace(output=x, auxiliary_heads={}),
        lambda x: SimpleNamespace(logits=x),
        lambda x: [x],
        lambda x: x[:, 0],
    ],
)
def test_the_usual_kinds_of_output_are_unwrapped(store, wrap):
    equal(applied(lambda batch: wrap(batch[:, :1]), store), store["tensors"][:][..., :1])


def test_a_model_may_reuse_its_output(store):
    def model(batch, kept=np.empty((5, 2), "f4")):  # noqa: B008
        return np.max(batch, axis=(2, 3), out=kept[: len(batch)])

    equal(applied(model, store, batch_size=5), store["tensors"][:].max(axis=(1, 2)))


@pytest.mark.parametrize(
    ("model", "returned"),
    [
        (lambda x: x[:, :, 1:-1, 1:-1], r"float32 \(2, 2, 6, 6\)"),
        (lambda x: x[0, 0], r"float32 \(8, 8\)"),
        (lambda x: x.transpose(0, 2, 3, 1), r"float32 \(2, 8, 8, 2\)"),
        (lambda x: None, "None"),
        (lambda x: (x, x), r"a tuple of \[float32"),
        (lambda x: np.array(["oats"] * len(x)), "<U4"),
    ],
)
def test_a_wrong_output_is_refused_with_what_was_sent_and_returned(store, model, returned):
    with pytest.raises(InputError, match=rf"given float32 \(2, 2, 8, 8\), and returned {returned}"):
        tried(model, store)


def test_an_output_that_changes_its_shape_is_refused(store):
    with pytest.raises(ModelError, match=r"float32 \(2,\) for a chip at first, and now"):
        applied(lambda batch: batch[:, 0, 0, : len(batch)], store, batch_size=4)


def test_an_error_shows_the_models_own_traceback(store):
    def three_bands(batch):
        return batch[:, 2]

    with pytest.raises(InputError) as caught:
        tried(three_bands, store)
    text = str(caught.value)
    assert "failed on float32 (2, 2, 8, 8)" in text and "IndexError" in text
    assert "in three_bands\n    return batch[:, 2]" in text and "predictor.py" not in text


def test_an_error_on_a_worker_keeps_its_traceback(store):
    def late(batch):
        return batch / (1 // (len(batch) < 3))

    with pytest.raises(ModelError) as caught:
        applied(late, store)
    assert "in late\n" in str(pickle.loads(pickle.dumps(caught.value)))


class OutOfMemoryError(RuntimeError):
    pass


def test_a_batch_is_halved_until_it_fits(store, caplog):
    def model(batch):
        if len(batch) > 3:
            raise OutOfMemoryError("Tried to allocate 2.00 GiB")
        return batch

    equal(applied(model, store, batch_size=12), store["tensors"][:])
    assert [record.args for record in caplog.records] == [(6,), (3,)]


def test_one_chip_that_does_not_fit_ends_the_run(store):
    def model(batch):
        raise RuntimeError("CUDA out of memory.")

    with pytest.raises(Shortage, match=r"smallest batch, float32 \(1, 2, 8, 8\)"):
        tried(model, store)


def test_a_predictor_is_loaded_once_in_a_process(store, tmp_path):
    (tmp_path / "net.py").write_text(
        f"open({str(tmp_path / 'loads')!r}, 'a').write('x')\ndef model(x): return x"
    )
    sent = pickle.dumps(tried(f"{tmp_path}/net.py:model", store))
    for _ in range(3):
        equal(pickle.loads(sent).predict(in_memory(store)), store["tensors"][:])
    assert (tmp_path / "loads").read_text() == "x"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent.py:model", "is not a file"),
        ("net.py", r"as in net\.py:model"),
        ("net.py:other", "has no 'other'. It has: model"),
        ("net.py:Net", "Net is a class"),
        ("net.py:SIZE", "of the type int"),
        ("broken.py:model", r'(?s)broken\.py", line 1.*ZeroDivisionError'),
        ("no_such_module:model", "There is no module no_such_module"),
        ("net.pth", "Load it in a Python file"),
        ("net.pt2", "is damaged"),
    ],
)
def test_what_is_no_model_is_refused(store, tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("SIZE = 3\nclass Net: pass\ndef model(x): return x")
    for name in ("broken.py", "net.pth", "net.pt2"):
        (tmp_path / name).write_text("1 / 0")
    with pytest.raises(InputError, match=message):
        tried(given, store)
