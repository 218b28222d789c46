"""Short, stable names for values."""

from __future__ import annotations

import hashlib
import json

import numpy as np


def fingerprint(*values: object) -> str:
    """Hash arrays by their bytes and anything else by its JSON."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).data)
        else:
            digest.update(json.dumps(value, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()[:32]
