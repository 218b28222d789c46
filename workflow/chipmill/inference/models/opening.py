"""Turn what the user names as MODEL into a value that any worker can load."""

from __future__ import annotations

import os
import re
import sys
import threading
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chipmill.errors import InputError, ModelError, path_of, wrong_kind
from chipmill.inference.models.bundles import Bundle, read_bundle
from chipmill.inference.models.estimators import PixelModel, is_estimator
from chipmill.inference.models.exported import exported_runner
from chipmill.inference.models.failures import explained
from chipmill.inference.models.identity import Identity, file_digest
from chipmill.inference.models.onnx_models import onnx_runner, weight_files
from chipmill.inference.models.python_models import Dumped, Named, Pickled
from chipmill.inference.models.runners import Device, Runner, runner_for
from chipmill.model.fingerprint import fingerprint

_NAMED = re.compile(r"(?P<home>.+\.py|[\w.]+):(?P<name>[\w.]+)")
_KINDS = "file.py:name, module:name, or a .pt2, .onnx or .joblib file"


@dataclass(kw_only=True)
class Loaded:
    """A model in this process's memory."""

    runner: Runner
    most: int = sys.maxsize  # the largest batch that is not known to run out of memory
    is_new: bool = True
    turn: threading.Lock = field(default_factory=threading.Lock)


# A process holds one model at a time, by its token and its device.
_loaded: dict[tuple[str, Device], Loaded] = {}
_loading = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model that can be pickled. It is small unless it was made from an object in memory."""

    name: str  # for messages and an output's metadata
    source: Path | Named | Dumped | Pickled
    digest: str = ""  # of a Python object's code and data
    weights: str = ""  # of its arrays alone
    files: dict[Path, str] = field(default_factory=dict)  # the digest of each file that it uses
    bundle: Bundle | None = None
    per_pixel: bool = False
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def key(self) -> str:
        return fingerprint(self.digest, sorted(set(self.files.values())))

    def add_files(self, paths: Iterable[Path]) -> None:
        self.files.update({path.resolve(): file_digest(path) for path in paths})

    def loaded(self, device: Device) -> Loaded:
        """Return the model, which the first call in a process loads."""
        with _loading:
            if (self.token, device) not in _loaded:
                _loaded.clear()
                try:
                    runner = self._load(device)
                except (Exception, SystemExit) as error:
                    text = f"The model {self.name} could not be loaded.{explained(error)}"
                    raise ModelError(text) from error
                _loaded[self.token, device] = Loaded(runner=runner)
            return _loaded[self.token, device]

    def _load(self, device: Device) -> Runner:
        source = self.source
        if isinstance(source, Path):
            runner = (onnx_runner if source.suffix == ".onnx" else exported_runner)(source, device)
            self._require_same_files()
            return runner
        identity = source.load()
        self._require_same_files()
        if isinstance(source, Named) and identity.weights != self.weights:
            raise InputError(
                "Its weights differ each time that it is loaded, so the workers would apply "
                "different models. Load them from a file, or give its random numbers a seed."
            )
        return _runner(identity, device)

    def _require_same_files(self) -> None:
        for path, digest in self.files.items():
            if path.exists() and file_digest(path) != digest:
                raise InputError(
                    f"{path} has changed since the run began. Put it back to resume, or pass "
                    "--overwrite to start anew."
                )


def open_model(given: Any) -> Model:
    """Check a model and find its key. Only a `.pt2` or `.onnx` file is left unloaded."""
    if not isinstance(given, str | os.PathLike):
        _require_model(given, "model")
        name = getattr(given, "__name__", type(given).__name__)
        identity = Identity(given)
        return Model(
            name=name,
            source=Pickled.of(given, identity.modules.values()),
            digest=identity.digest,
            files=identity.files,
            per_pixel=is_estimator(given),
        )
    named = _NAMED.fullmatch(text := os.fspath(given))
    if named and not named["home"].endswith(".py"):
        return _of_python(text, Named(named["home"], named["name"], Path.cwd()))
    path = path_of(named["home"] if named else text, "MODEL").resolve()
    if not path.is_file():
        raise InputError(f"The model {path} is not a file. MODEL is {_KINDS}.")
    if named:
        source = Named(path, named["name"], path.parent)
        return _of_python(f"{path.name}:{named['name']}", source, path)
    if path.suffix in (".joblib", ".pkl", ".pickle"):
        return _of_python(path.name, Dumped(path), path)
    if path.suffix not in (".pt2", ".onnx"):
        raise InputError(f"{path} is no model that chipmill can load. {_remedy(path)}")
    model = Model(
        name=path.name, source=path, bundle=read_bundle(path) if path.suffix == ".pt2" else None
    )
    model.add_files([path, *(weight_files(path) if path.suffix == ".onnx" else ())])
    return model


def _remedy(path: Path) -> str:
    if path.suffix == ".py":
        return f"Name the function or the model in it, as in {path.name}:model."
    if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".h5", ".keras"):
        return "Load it in a Python file and give file.py:name, or use chipmill.save_model."
    return f"MODEL is {_KINDS}."


def _of_python(name: str, source: Named | Dumped, *files: Path) -> Model:
    try:
        identity = source.load()
        _require_model(identity.target, "It")
    except (Exception, SystemExit) as error:
        raise InputError(f"The model {name} could not be loaded.{explained(error)}") from error
    model = Model(
        name=name,
        source=source,
        digest=identity.digest,
        weights=identity.weights,
        files=identity.files,
        per_pixel=is_estimator(identity.target),
    )
    model.add_files([*files, *(Path(str(each.__file__)) for each in identity.modules.values())])
    with _loading:
        _loaded.clear()
        _loaded[model.token, "cpu"] = Loaded(runner=_runner(identity, "cpu"))
    return model


def _require_model(found: Any, subject: str) -> None:
    if isinstance(found, type):
        raise InputError(
            f"{found.__name__} is a class, which has no weights. Give an instance of it, or a "
            "function without arguments that returns one."
        )
    if not (callable(found) or is_estimator(found)):
        raise wrong_kind(subject, f"a function, a network or an estimator, or {_KINDS}", found)


def _runner(identity: Identity, device: Device) -> Runner:
    found = identity.target
    if is_estimator(found):
        return PixelModel(found).runner
    return runner_for(found, identity.networks, device)
