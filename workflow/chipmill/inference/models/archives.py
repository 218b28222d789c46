"""Read a `.pt2` file without running any code that it names.

`torch.export.load` unpickles sample inputs and some weights, loads compiled libraries, imports the
modules that a file's input specs name, and evaluates its shape expressions, guards and operators'
names as Python. So it never gets the user's file. It gets a new archive, which has only raw
tensors, and a graph in which every piece of text has been checked.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chipmill.errors import InputError

GRAPH = "models/model.json"
_CONFIGS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_RAW = re.compile(
    r"archive_format|archive_version|byteorder|\.data/version|data/weights/weight_\d+"
    r"|data/constants/tensor_\d+"
)
_NAME = re.compile(r"(?!.*__\w+__\.)[\w.@ -]*", re.ASCII)
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims)\.(?!from_file|save|_print|_?cufft|warn)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond)"
    r"|torch\.(_sym_sqrt|sym_(float|int|ite|max|min|not|sum))|math\.(ceil|floor|trunc)"
    r"|_operator\.(add|and_|eq|floordiv|ge|getitem|gt|le|lshift|lt|mod|mul|ne|neg|or_|pos|pow"
    r"|rshift|sub|truediv)",
    re.ASCII,
)
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
# These names may appear in the arithmetic of shapes, in SymPy's form or in Python's.
_WORDS = {
    "Abs", "Add", "And", "CeilDiv", "CeilToInt", "CleanDiv", "Equality", "Float", "FloatPow",
    "FloatTrueDiv", "FloorDiv", "FloorToInt", "GreaterThan", "Identity", "IntTrueDiv", "Integer",
    "LessThan", "Max", "Min", "Mod", "Mul", "Not", "Or", "Pow", "PowByNatural", "PythonMod",
    "Rational", "RoundToInt", "StrictGreaterThan", "StrictLessThan", "Symbol", "ToFloat",
    "TruncToFloat", "TruncToInt", "Unequality", "false", "true",
    "L", "abs", "ceil", "float", "floor", "int", "math", "max", "min", "round", "size", "stride",
    "storage_offset", "sym_float", "sym_int", "sym_ite", "sym_max", "sym_min", "sym_not", "torch",
    "trunc",
}  # fmt: skip
_ARITHMETIC = (
    ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Attribute, ast.Subscript, ast.Constant,
    ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Load, ast.operator,
    ast.unaryop, ast.boolop, ast.cmpop,
)  # fmt: skip
# Text may only name a symbol, spell a number or pick an input. SymPy evaluates any other.
_QUOTED = re.compile(r"(?<=Symbol\()'[a-z]+\d+'|(?<=Float\()'[\d.e+-]+'|(?<=\[)'[\w-]+'(?=\])")


class _Unsafe(Exception):
    """The file holds something that could run code. The message says what was found."""


@contextmanager
def opened(path: Path, *, is_new: bool = False) -> Iterator[dict[str, zipfile.Path]]:
    """Yield the members of an archive, by their names under its one top folder.

    `is_new` says that the archive is the user's own model, which is being saved.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            files = (file for file in archive.namelist() if not file.endswith("/"))
            yield {file.partition("/")[2]: zipfile.Path(archive, file) for file in files}
    except _Unsafe as error:
        if is_new:
            raise InputError(f"It holds {error}, which a bundle cannot hold.") from None
        raise InputError(
            f"{path} holds {error}, with which loading it could run code. If you trust "
            "the file, load it in a Python file of your own, and give file.py:name."
        ) from None
    except InputError:
        raise
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or is not from torch.export.save of PyTorch 2.9 or later "
            f"({error!r}). Save the model again."
        ) from error


def checked_copy(path: Path, *, is_new: bool = False) -> io.BytesIO:
    """Return an archive of the file's graph and tensors, which are moved to the CPU."""
    with opened(path, is_new=is_new) as members, zipfile.ZipFile(data := io.BytesIO(), "w") as copy:
        if any(name.startswith("data/aotinductor/") for name in members):
            raise _Unsafe("a compiled library")
        if others := [name for name in members if name.startswith("models/") and name != GRAPH]:
            raise InputError(
                f"{path} has a further program, {others[0]}. Combine the programs in a Python "
                "file, and give file.py:name."
            )
        for name in (GRAPH, *_CONFIGS):
            text = json.dumps(_checked(json.loads(members[name].read_bytes()), ""))
            copy.writestr(_entry(name), text)
        for name in filter(_RAW.fullmatch, members):
            copy.writestr(_entry(name), members[name].read_bytes())
        copy.writestr(_entry("data/sample_inputs/model.pt"), b"")
    data.seek(0)
    return data


def _entry(name: str) -> zipfile.ZipInfo:
    """Archive members get no date, so that the same model gives the same bytes."""
    return zipfile.ZipInfo(f"model/{name}")


def _checked(value: Any, key: str, *, in_node: bool = False) -> Any:
    """Return a part of the JSON without its annotations, or raise if its text is not harmless."""
    if key in ("metadata", "treespec_namedtuple_fields"):
        return {}
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if (key == "use_pickle" and value) or key in ("as_custom_obj", "custom_obj"):
        raise _Unsafe("a pickled object")
    if isinstance(value, list):
        return [_checked(item, key, in_node=in_node) for item in value]
    if isinstance(value, dict):
        in_node = key == "nodes" or (in_node and key != "graph")
        return {_text(k, ""): _checked(v, k, in_node=in_node) for k, v in value.items()}
    # An operator's text arguments, such as the equation of an einsum, are only ever data.
    is_data = in_node and key in ("as_string", "as_strings")
    return _text(value, key) if isinstance(value, str) and not is_data else value


def _text(text: str, key: str) -> str:
    if key == "torch_version":
        return re.sub(r"[^\w.+]", "", text)
    if key in ("target", "as_operator"):
        is_safe, what = bool(_OPERATOR.fullmatch(text)), "the operator"
    elif key in ("expr_str", "guards_code"):
        is_safe, what = _is_arithmetic(text), "the expression"
    elif key in ("in_spec", "out_spec"):
        is_safe, what = _is_plain(json.loads(text)[1]), "the input or output type"
    elif key == "path_name":
        is_safe, what = bool(re.fullmatch(r"(weight|tensor)_\d+", text)), "the object"
    else:
        is_safe, what = bool(_NAME.fullmatch(text)), "the name"
    if not is_safe:
        raise _Unsafe(f"{what} {text[:200]!r}")
    return text


def _is_arithmetic(text: str) -> bool:
    bare = _QUOTED.sub("0", text)
    if not re.fullmatch(r"[\w ()\[\].,%/*+<>=!&|^-]*", bare, re.ASCII):
        return False
    try:
        nodes = list(ast.walk(ast.parse(bare, mode="eval")))
    except SyntaxError:
        return False
    words = {getattr(node, "id", None) or getattr(node, "attr", "L") for node in nodes}
    unknown = [word for word in words - _WORDS if not re.fullmatch(r"[suz]f?\d+", word)]
    return not unknown and all(isinstance(node, _ARITHMETIC) for node in nodes)


def _is_plain(spec: dict[str, Any]) -> bool:
    """Tell whether inputs or outputs are nested in tuples, lists and dicts with simple keys."""
    keys = json.loads(spec["context"] or "null") or []
    return (
        spec["type"] in _CONTAINERS
        and isinstance(keys, list)
        and all(isinstance(key, str) and _NAME.fullmatch(key) for key in keys)
        and all(map(_is_plain, spec["children_spec"]))
    )
