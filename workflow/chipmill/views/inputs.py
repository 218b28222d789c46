"""The scenes and bands that a preview or a spectral table is asked for."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from chipmill.catalogs import Product, open_scene
from chipmill.errors import InputError
from chipmill.model.bands import RESOLUTIONS, band_name
from chipmill.model.scene import Scene

log = logging.getLogger(__name__)

DEFAULT_BANDS = ("B08", "B04", "B03", "B02")


def band_names(bands: str | Sequence[str]) -> tuple[str, ...]:
    """Return ESA's names for a list of bands, or for text such as `B04,nir`."""
    typed = bands.split(",") if isinstance(bands, str) else bands
    names = tuple(dict.fromkeys(filter(None, map(band_name, typed))))
    if not names or len(names) != len(typed):
        raise InputError(
            f"--bands {','.join(typed)}: name each band once, from {', '.join(RESOLUTIONS)}."
        )
    return names


def open_scenes(
    products: Sequence[Product], bands: Sequence[str], offset: int | None
) -> list[Scene]:
    """Read the headers, and raise every scene's bad input together."""
    if offset is not None and abs(offset) >= 2**16:
        raise InputError(f"--offset {offset} is larger than any pixel. ESA's is -1000 or 0.")
    with ThreadPoolExecutor(8) as pool:
        scenes = list(pool.map(lambda p: open_scene(p, bands, offset=offset), products))
    if problems := [problem for scene in scenes for problem in scene.problems]:
        raise InputError(*problems)
    for warning in dict.fromkeys(warning for scene in scenes for warning in scene.warnings):
        log.warning("%s", warning)
    return scenes
