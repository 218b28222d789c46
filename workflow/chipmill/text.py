"""Users' text, in whichever encoding their program saved it."""

from __future__ import annotations

# Among all code pages, statistics take a few Western accents for something rarer.
_USUAL = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"),
    *("utf-32", "utf-32-be", "utf-32-le", "cp1252", "cp1251", "cp1253", "cp1255", "cp1256"),
    *("cp874", "cp932", "cp949", "big5hkscs", "gb18030"),
]


def encoding_of(data: bytes) -> str:
    """Return the name of a codec, or raise `UnicodeError` if the bytes are not text."""
    from chardet import detect

    found = detect(data, max_bytes=len(data) + 1, include_encodings=_USUAL, compat_names=False)
    if found["encoding"] is None:
        raise UnicodeError("it is not text")
    return found["encoding"]


def decoded(data: bytes) -> str:
    return data.decode(encoding_of(data))
