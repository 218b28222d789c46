"""Small stores to look at, and a way to read a report back."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
from PIL import Image

from chipmill.model.schema import Field
from support.stores import write_store

BANDS = ("B08", "B04", "B03", "B02")
THRESHOLDS = [6000.0, 4000.0, 4000.0, 3000.0]


def scene_entry(name, *, west=500_000, north=6_000_000, crs="EPSG:32631", side=1000, **changes):
    size = {"pixel_width": 10, "pixel_height": 10, "width": side, "height": side}
    return {
        "id": name,
        "acquired": "2023-06-14T10:56:21+00:00",
        "crs": crs,
        "grid": {"west": west, "north": north, **size},
        "offsets": [-1000] * 4,
        "quantification": [10_000.0] * 4,
        "thresholds": THRESHOLDS,
        "fallback": None,
        "histogram": {"step": 100, "counts": [[0, 5, 90, 5]] * 4},
        "error": None,
    } | changes


def chip_store(path, scenes, count, *, size=4, table=None, **columns):
    """Rows dealt in turn to the scenes, at random places on them, with random uint8 chips."""
    rng = np.random.default_rng(0)
    scene = (np.arange(count) % len(scenes)).astype(np.int32)
    west, north, side = (
        np.array([s["grid"][k] for s in scenes])[scene] for k in ("west", "north", "width")
    )
    columns = {
        "scene": scene,
        "epsg": np.array([s["crs"][5:] for s in scenes], np.int32)[scene],
        "west": west + 10.0 * rng.integers(0, side),
        "north": north - 10.0 * rng.integers(0, side),
        "pixel_width": np.full(count, 10.0),
        "pixel_height": np.full(count, 10.0),
        "valid_fraction": np.ones(count, np.float32),
        "cloud_fraction": np.zeros(count, np.float32),
    } | columns
    attributes = {
        "kind": "chips",
        "recipe": {"size": size, "bands": BANDS, "scale": "percentile", "dtype": "uint8"},
        "points": {"x": "lon", "y": "lat", "crs": "EPSG:4326"},
        "scenes": scenes,
    }
    return write_store(
        path,
        {"tensors": rng.integers(1, 256, (count, size, size, 4), dtype=np.uint8)},
        fields=[
            Field(name="tensors", dtype="uint8", shape=(size, size, 4), channels=BANDS, nodata=0)
        ],
        columns=columns,
        table=table and pa.table(table),
        attributes=attributes,
    )


def national_store(path, count):
    """Points all over 70 tiles on 10 dates each, with every status: hard for a map to compress."""
    rng = np.random.default_rng(1)
    scenes = [
        scene_entry(
            f"S2A_MSIL2A_2023{n // 70:04}T105621_N0509_R037_T31U{n % 70:02}",
            west=200_000 + n % 7 * 100_000,
            north=6_400_000 - n % 70 // 7 * 100_000,
            side=10_980,
            thresholds=(THRESHOLDS * rng.lognormal(0, 0.13, 4)).tolist(),
            fallback=None if n % 233 else "the mask holds 12 of B08's pixels and needs 1,000",
        )
        for n in range(700)
    ]
    table = {
        "PCDS": pa.array(np.arange(count)).cast(pa.string()),
        "class": pa.array(rng.integers(0, 40, count)).cast(pa.string()),
    }
    return chip_store(
        path,
        scenes,
        count,
        size=2,
        table=table,
        status=rng.choice(np.array([0, 1, 2, 5], np.uint8), count, p=[0.6, 0.2, 0.15, 0.05]),
        cloud_fraction=rng.random(count, np.float32),
    )


def decode(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


class Page(HTMLParser):
    """A page's elements as (section, tag, attributes), and the text of each section."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self._section = [], {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        if tag == "section":
            self._section = dict(attributes)["id"]
        self.elements.append((self._section, tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.text.setdefault(self._section, []).append(data.strip())

    def find(self, section, tag):
        return [found for *where, found in self.elements if where == [section, tag]]
