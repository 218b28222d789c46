"""Decoding tiles' codestreams on the GPU, with nvImageCodec."""

from __future__ import annotations

import logging
import os
import struct
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from chipmill.model.scene import Raster

log = logging.getLogger(__name__)

# The width, height and depth (bits minus one) in a codestream's SIZ segment.
_SIZ = struct.Struct(">8xII26xB")
_GREYSCALE = 17
_IMAGES_AT_ONCE = 32


def suits(raster: Raster) -> bool:
    """Tell whether a raster's tiles can each be moved to (0, 0), as nvJPEG2000 requires.

    ESA's 10 m tiles can. Its 20 m and 60 m tiles, of 640 and 192 pixels, cannot.
    """
    axes = (raster.block_height, raster.grid.height), (raster.block_width, raster.grid.width)
    aligned = all(tile.bit_count() == 1 or tile >= length for tile, length in axes)
    plain = raster.work_dtype == "uint16" and raster.mask is None and not raster.pieces
    return raster.is_jp2 and aligned and plain and not raster.fills


class GpuDecoder:
    """Decodes batches of codestreams, for one thread. `on_cpu` uses nvImageCodec's CPU backend."""

    def __init__(self, *, on_cpu: bool) -> None:
        # nvImageCodec logs an error for each format whose library is absent, and we need only one.
        # It also prints "Failed to load" lines straight to stderr, whatever the verbosity.
        if not log.isEnabledFor(logging.DEBUG):
            os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
        self._codec = codec = import_module("nvidia.nvimgcodec")
        # By default, an image that the GPU refuses would silently go to a CPU decoder.
        kind = codec.BackendKind.CPU_ONLY if on_cpu else codec.BackendKind.GPU_ONLY
        device = codec.NVIMGCODEC_DEVICE_CPU_ONLY if on_cpu else codec.NVIMGCODEC_DEVICE_CURRENT
        # Each thread sends the GPU one image at a time, and then mostly waits.
        self._decoder = codec.Decoder(
            device_id=device, max_num_cpu_threads=_IMAGES_AT_ONCE, backends=[codec.Backend(kind)]
        )
        # The defaults would give 8-bit RGB.
        self._params = codec.DecodeParams(
            allow_any_depth=True, color_spec=codec.ColorSpec.UNCHANGED
        )

    def decode(self, codestreams: Sequence[bytes]) -> list[Any]:
        """Return a (height, width, 1) image for each codestream, or None if it is refused.

        An image owns its memory, which is ready once the default stream has been synchronised.
        A truncated main header can crash nvImageCodec, so pass only files that GDAL has opened.
        """
        files = [_as_jp2_file(codestream) for codestream in codestreams]
        try:
            sources = [self._codec.CodeStream(file) for file in files]
            images = self._decoder.decode(sources, params=self._params)
        except (RuntimeError, ValueError, MemoryError) as error:
            log.debug("nvImageCodec failed: %s", error)
            return [None] * len(files)
        return [
            image if image is not None and _matches_header(image, codestream) else None
            for image, codestream in zip(images, codestreams, strict=True)
        ]


def open_decoder(*, on_cpu: bool) -> GpuDecoder | None:
    """Return a decoder that has decoded a test image. If that fails, warn and return None."""
    import imagecodecs

    sample = imagecodecs.jpeg2k_encode(
        np.arange(64 * 64, dtype=np.uint16).reshape(64, 64), codecformat="j2k", reversible=True
    )
    try:
        decoder = GpuDecoder(on_cpu=on_cpu)
        if decoder.decode([bytes(sample)])[0] is not None:
            return decoder
        reason = "it decodes no JPEG 2000, so nvJPEG2000 may be missing"
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error)
    log.warning(
        "nvImageCodec cannot be used (%s). The CPU decodes instead, which gives the same pixels. "
        "Run `chipmill doctor`.",
        reason,
    )
    return None


def _matches_header(image: Any, codestream: bytes) -> bool:
    width, height, depth = _SIZ.unpack_from(codestream)
    dtype = np.uint8 if depth < 8 else np.uint16
    return tuple(image.shape) == (height, width, 1) and image.dtype == dtype


def _as_jp2_file(codestream: bytes) -> bytes:
    """Wrap a codestream as a greyscale JP2 file. nvImageCodec treats a bare one as colour."""
    width, height, depth = _SIZ.unpack_from(codestream)
    image = _box(b"ihdr", struct.pack(">IIH4B", height, width, 1, depth, 7, 0, 0))
    colour = _box(b"colr", struct.pack(">3BI", 1, 0, 0, _GREYSCALE))
    boxes = {
        b"jP  ": b"\r\n\x87\n",
        b"ftyp": b"jp2 \0\0\0\0jp2 ",
        b"jp2h": image + colour,
        b"jp2c": codestream,
    }
    return b"".join(_box(kind, body) for kind, body in boxes.items())


def _box(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I4s", 8 + len(body), kind) + body
