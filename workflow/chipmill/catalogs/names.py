"""What the names of files and products say."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath

from chipmill.catalogs.product import SCL
from chipmill.model.bands import band_name

RASTER_SUFFIXES = (".tif", ".tiff", ".jp2")
# Layers that come with a scene and are not bands.
SIDE_LAYERS = frozenset({"TCI", "VISUAL", "AOT", "WVP", "PVI"})
RESOLUTION_FOLDER = re.compile(r"R(\d{2})m", re.IGNORECASE)

_WORD = re.compile(r"[^_.\- ]+")
_METRES = re.compile(r"(\d{1,4})m", re.IGNORECASE)
_BAND_NUMBER = re.compile(r"B\d", re.IGNORECASE)
_ESA_NAME = re.compile(r"S2[A-Z]_MSIL(?:1C|2A)_\d{8}T\d{6}_N\d{4}_R\d{3}_T\w{5}_\d{8}T\d{6}")
_TILE = re.compile(r"(?<![A-Za-z0-9])T?(\d{1,2}[C-X][A-Z]{2})(?![A-Za-z0-9])")
_TIME = re.compile(r"(?<!\d)(20\d\d)-?(\d\d)-?(\d\d)(?:T(\d\d):?(\d\d):?(\d\d))?(?!\d)")
_BASELINE = re.compile(r"_N(\d\d)\.?(\d\d)(?!\d)")
_LEVEL_1C = re.compile(r"(?:MSI|(?<![A-Z]))L1C(?![A-Z])", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerName:
    """A name such as `T30UVE_20190627T113321_B04_10m`, taken apart."""

    key: str  # all but the layer and the resolution, so the same for each file of a scene
    layer: str | None  # a band, SCL or a side layer; None if it names none, or several
    metres: int | None
    sure: bool = True  # False for `red_sea`, where the band may be an ordinary word


def layer_name(stem: str) -> LayerName:
    """Take apart a file's stem, an asset's key or a band's description."""
    words = list(_WORD.finditer(stem))
    sizes = [word for word in words if _METRES.fullmatch(word[0])][-1:]
    metres = int(sizes[0][0][:-1]) if sizes else None
    layers = [(word, layer) for word in words if (layer := _layer(word[0]))]
    coded = [(word, layer) for word, layer in layers if _is_code(word[0])]
    numbered = {layer for word, layer in coded if _BAND_NUMBER.match(word[0])}
    if not layers or len(numbered) > 1:
        return LayerName(key=_without(stem, sizes), layer=None, metres=metres)
    chosen, layer = (coded or layers)[-1]
    # `B04_red` names its band twice.
    twice = [
        word
        for word, other in layers
        if other == layer
        and word[0].upper() != chosen[0].upper()
        and abs(words.index(word) - words.index(chosen)) == 1
    ]
    key = _without(stem, [chosen, *twice, *sizes])
    sure = bool(coded) or all(word in sizes for word in words[words.index(chosen) + 1 :])
    return LayerName(key=key, layer=layer, metres=metres, sure=sure)


def is_raster(name: str) -> bool:
    return name.lower().endswith(RASTER_SUFFIXES)


def home_of(path: PurePosixPath) -> tuple[PurePosixPath, bool]:
    """Return the folder of the product that a file belongs to, and whether it is a SAFE."""
    folders = path.parts[:-1]
    for depth in range(len(folders) - 1, max(len(folders) - 5, -1), -1):
        if folders[depth] == "GRANULE":
            return PurePosixPath(*folders[:depth]), True
    parent = path.parent
    return (parent.parent if RESOLUTION_FOLDER.fullmatch(parent.name) else parent), False


def plain_name(name: str) -> str:
    """Return a product's name without `.SAFE`, `.zip` or `.json`."""
    return re.sub(r"(\.SAFE)?(\.zip|\.json)?$", "", name, count=1, flags=re.IGNORECASE)


def esa_name(text: str) -> str | None:
    found = _ESA_NAME.search(text)
    return found[0] if found else None


def tile_in(text: str) -> str | None:
    found = _TILE.search(text)
    return found[1].zfill(5) if found else None


def baseline_in(text: str) -> str | None:
    found = _BASELINE.search(text)
    return f"{found[1]}.{found[2]}" if found else None


def says_level_1c(text: str) -> bool:
    return bool(_LEVEL_1C.search(text))


def time_in(text: str) -> datetime | None:
    """Return the first date in a name, which in ESA's names is that of the acquisition."""
    for found in _TIME.finditer(text):
        year, month, day, hour, minute, second = (int(part or 0) for part in found.groups())
        try:
            return datetime(year, month, day, hour, minute, second, tzinfo=UTC)
        except ValueError:
            continue
    return None


def utc(moment: datetime) -> datetime:
    return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)


def _layer(word: str) -> str | None:
    upper = word.upper()
    return upper if upper == SCL or upper in SIDE_LAYERS else band_name(word)


def _is_code(word: str) -> bool:
    return bool(_BAND_NUMBER.match(word)) or word.upper() in {SCL, *SIDE_LAYERS} - {"VISUAL"}


def _without(stem: str, words: list[re.Match[str]]) -> str:
    for word in sorted(words, key=lambda word: -word.start()):
        stem = stem[: max(word.start() - 1, 0)] + stem[word.end() :]
    return stem.strip("_.- ")
