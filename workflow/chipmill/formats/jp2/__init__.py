"""JPEG 2000 tiles cut down to what some pixels need, for any library decoder to decode."""

from chipmill.formats.jp2.tiles import Tiles, open_tiles

__all__ = ["Tiles", "open_tiles"]
