"""A decoder for JPEG 2000 as ESA writes it (ITU-T T.800), which decodes only the wanted pixels.

`tiles` fetches a tile's bytes, and `packets` finds its code blocks. `decoder` turns the blocks into
pixels, through `lanes` and `wavelet`. `thinning` instead writes the blocks as a codestream for
OpenJPEG or nvImageCodec. `io.readers.jp2` chooses between the two.

A cell is a square of `CELL` pixels a side. A `wanted` array marks the cells of a tile that must be
decoded exactly. The other cells may hold any values.
"""
