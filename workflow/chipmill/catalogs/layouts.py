"""Grouping files into products by their names: SAFEs, flat folders and multi-band files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from chipmill.catalogs import names
from chipmill.catalogs.headers import described_bands
from chipmill.catalogs.product import SCL, Asset, Product
from chipmill.errors import ChipmillError, ReadError
from chipmill.model.scene import File
from chipmill.rasters.gdal import open_header

Report = Callable[[str], None]

_METADATA = re.compile(r"(.*?)[_.\-]?(MTD_MSIL(1C|2A)|product[_-]metadata)\.xml", re.IGNORECASE)
_MASK = re.compile(r"MSK_|CLD_|SNW_|thumbnail|preview|L2A_PVI", re.IGNORECASE)
# Their band numbers and scales mean something else.
_OTHER_MISSIONS = re.compile(r"L[COTEM]0\d_L[12]|HLS\.L30")
_OTHER_FORMATS = (".vrt", ".nc", ".img", ".j2k", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".tmp")


@dataclass(slots=True)
class _Home:
    """The files of one SAFE or flat folder."""

    path: PurePosixPath
    is_safe: bool = False
    rasters: dict[str, list[File]] = field(default_factory=lambda: defaultdict(list))
    band_keys: set[str] = field(default_factory=set)
    has_side_layers: bool = False
    # By what their names start with.
    metadata: dict[str, list[File]] = field(default_factory=lambda: defaultdict(list))
    manifest: File | None = None


@dataclass(slots=True)
class _Leftovers:
    """Rasters whose bands could not be told."""

    unnamed: list[File] = field(default_factory=list)
    broken: list[tuple[File, ReadError]] = field(default_factory=list)


class Grouping:
    """Local files, sorted by their names into the SAFEs and flat folders that they make up."""

    def __init__(self, files: Iterable[File], report: Report) -> None:
        self._report = report
        self._homes: dict[PurePosixPath, _Home] = {}
        for file in sorted(files, key=str):
            self._add(file)

    def products(self, key: str | None = None) -> list[Product]:
        """Return the products, and report what is passed over.

        With a `key`, only the scene of that name is made, and no other scene's raster is opened.
        """
        return [x for home in self._homes.values() for x in _products(home, key, self._report)]

    def _add(self, file: File) -> None:
        path = _path(file)
        folder, in_granule = names.home_of(path)
        home = self._homes.setdefault(folder, _Home(folder))
        home.is_safe |= in_granule
        if names.is_raster(path.name):
            if _MASK.match(path.name) or (in_granule and "QI_DATA" in path.parts[-3:]):
                return
            name = names.layer_name(path.stem)
            home.rasters[name.key].append(file)
            if name.layer in names.SIDE_LAYERS:
                home.has_side_layers = True
            elif name.layer not in (None, SCL):
                home.band_keys.add(name.key)
        elif _METADATA.fullmatch(path.name):
            home.metadata[_METADATA.sub(r"\1", path.name)].append(file)
        elif path.name == "manifest.safe":
            home.manifest = file
        elif _is_unusable_scene(path.name):
            self._report(f"{file}: passed over: it is not a finished GeoTIFF, JP2 or zip file.")


def described(name: str, *clues: str) -> Product:
    """Start a product from what the clues say; an earlier clue wins."""
    text = " ".join(clues)
    return Product(
        id=name,
        source="",
        acquired=names.time_in(text),
        esa_name=names.esa_name(text),
        tile=names.tile_in(text),
        baseline=names.baseline_in(text),
        level_1c=names.says_level_1c(text),
    )


def broken(file: File, error: ChipmillError, report: Report, *, named: bool) -> list[Product]:
    """Keep an unreadable file as a product that fails, if it is meant to be one."""
    name = names.plain_name(_path(file).stem)
    if not named and not (names.tile_in(name) and names.time_in(name)):
        report(f"Passed over {error}")
        return []
    if not isinstance(error, ReadError):
        raise error
    product = described(names.esa_name(name) or name, name)
    key = names.layer_name(name).key
    return [replace(product, source=str(file), key=key, unreadable=(str(error),))]


def stack_assets(file: File) -> list[Asset]:
    """Return the bands that a file's band descriptions name, or raise `ReadError`."""
    with open_header(file) as dataset:
        bands = described_bands(dataset)
    return [Asset(band=band, file=file, index=index) for index, band in bands]


def _products(home: _Home, only: str | None, report: Report) -> list[Product]:
    found: dict[str, list[Asset]] = {}
    left = _Leftovers()
    for key, files in home.rasters.items():
        if only is not None and not home.is_safe and key.casefold() != only.casefold():
            continue
        for scene, assets in _assets(key, files, left, report).items():
            if any(asset.band != SCL for asset in assets):
                found[scene] = assets
            elif assets:
                report(f"{assets[0].file}: passed over: no band file shares its name.")
    if unnamed := left.unnamed:
        others = f" and {len(unnamed) - 1:,} more in its folder" if len(unnamed) > 1 else ""
        report(
            f"{unnamed[0]}{others}: passed over: neither the name nor the band descriptions name "
            "a Sentinel-2 band, such as B04 or red."
        )
    if not found and (home.is_safe or home.metadata or home.manifest or home.has_side_layers):
        report(f"{home.path}: passed over: it holds no Sentinel-2 band files.")
    several = len(found) > 1 or (only is not None and not home.is_safe and len(home.band_keys) > 1)
    products = [_product(home, key, assets, several) for key, assets in found.items()]
    for file, error in left.broken:
        products += broken(file, error, report, named=only is not None)
    return products


def _assets(
    key: str, files: list[File], left: _Leftovers, report: Report
) -> dict[str, list[Asset]]:
    """Return the assets of files that share a key, by scene."""
    if _OTHER_MISSIONS.match(key):
        report(f"{files[0]} and its other bands: passed over: it is not a Sentinel-2 scene.")
        return {}
    scenes: dict[str, list[Asset]] = defaultdict(list)
    for file in files:
        path = _path(file)
        name = names.layer_name(path.stem)
        if name.layer in names.SIDE_LAYERS:
            continue
        doubtful = name.layer is None or (len(files) == 1 and not name.sure)
        if doubtful:
            try:
                stacked = stack_assets(file)
            except ReadError as error:
                left.broken.append((file, error))
                continue
            if stacked:
                scenes[path.stem if name.layer else key] += stacked
                continue
        if doubtful or name.layer is None:
            left.unnamed.append(file)
            continue
        folder = names.RESOLUTION_FOLDER.fullmatch(path.parent.name)
        metres = name.metres or (int(folder[1]) if folder else None)
        scenes[key].append(Asset(band=name.layer, file=file, metres=metres))
    return scenes


def _product(home: _Home, key: str, assets: list[Asset], several: bool) -> Product:
    folder = names.plain_name(home.path.name)
    if several and home.is_safe:
        product = described(f"{folder}_{key}", key, folder)
    elif home.is_safe and not names.esa_name(folder):
        product = described(folder, key, folder)
    elif home.is_safe or not key or (names.esa_name(folder) and not several):
        product = described(names.esa_name(folder) or folder or "scene", folder, key)
    else:
        product = described(key, key)
    files = {asset.file for asset in assets}
    if len(files) == 1 and assets[0].index is not None:
        source = str(assets[0].file)
    else:
        source = str(home.path / f"{key}*") if several else str(home.path)
    metadata, warnings = _metadata(home, key, several)
    return replace(
        product,
        source=source,
        is_safe=home.is_safe,
        key=key,
        assets=tuple(assets),
        metadata=metadata,
        manifest=home.manifest,
        warnings=warnings,
    )


def _metadata(home: _Home, key: str, several: bool) -> tuple[tuple[File, ...], tuple[str, ...]]:
    """Return the documents that may describe a scene, and a warning if that cannot be told."""
    if key and key in home.metadata:
        return tuple(home.metadata[key]), ()
    free = [
        file
        for name, files in home.metadata.items()
        if name not in home.rasters or not name
        for file in files
    ]
    # These are matched by the tile and date that they state, once they are read.
    if home.is_safe or (names.tile_in(key) and names.time_in(key)):
        return tuple(free), ()
    plain = home.metadata.get("", []) if several else free
    if plain and several:
        return (), (
            f"{plain[0]}: not used, since its folder holds several scenes. Name it "
            f"{key}_{_path(plain[0]).name} if it describes {key}.",
        )
    return tuple(plain), ()


def _is_unusable_scene(name: str) -> bool:
    if not name.lower().endswith(_OTHER_FORMATS + _UNFINISHED):
        return False
    return bool(re.match(r"S2[A-Z]_", name) or names.layer_name(name).layer)


def _path(file: File) -> PurePosixPath:
    return PurePosixPath(str(file))
