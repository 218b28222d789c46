"""Draw the README's picture from a demo folder.

chipmill demo && python scripts/readme_picture.py chipmill-demo docs/images/demo.jpg
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import chipmill
from chipmill.demo.acquisitions import GRID
from chipmill.model.records import scene_records
from chipmill.views import pictures
from chipmill.views.preview import write_preview

WIDTH, HEIGHT = 1600, 640
MAP_WIDTH = 1024
CHIP, GAP, ACROSS = 66, 5, 7
INK, QUIET, BACKGROUND = "#f2f5f3", "#9fb0aa", "#101816"
COVERS = ("sand", "built_up", "cropland", "grassland", "forest", "water")


def draw_scenes(axes, store):
    """Lay the scenes that gave the most chips on top."""
    with tempfile.TemporaryDirectory() as folder:
        for scene in sorted(scene_records(store.attributes), key=lambda scene: scene.rows):
            path = write_preview(scene.source, Path(folder, "a.tif"), overwrite=True)
            with rasterio.open(path) as file:
                west, south, east, north = file.bounds
                axes.imshow(file.read().transpose(1, 2, 0), extent=(west, east, south, north))
    axes.set(xlim=(GRID.west, GRID.east), ylim=(GRID.south, GRID.north))


def draw_chips(figure, land, store):
    rows = store.rows
    clear = rows[(rows.status == "ok") & (rows.cloud_fraction == 0)]
    view = pictures.views(store)["rgb"]
    left = MAP_WIDTH + 42
    for line, cover in enumerate(COVERS):
        top = 84 + line * 91
        text(figure, left, top - 6, cover.replace("_", "-"), 9.5, QUIET)
        chosen = clear[clear.land_cover == cover].sample(ACROSS, random_state=line)
        for column, chip in enumerate(pictures.paint(store, view, chosen.index.to_numpy())):
            axes = add_axes(figure, left + column * (CHIP + GAP), top, CHIP, CHIP)
            axes.imshow(chip, interpolation="nearest")
        for _, row in chosen.iterrows():
            square = Rectangle((row.west, row.north), 160, -160, fill=False, ec="#ffe14d", lw=1.3)
            land.add_patch(square)


def add_axes(figure, left, top, width, height):
    box = np.array([left, HEIGHT - top - height, width, height]) / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    axes = figure.add_axes(box)
    axes.set_axis_off()
    return axes


def text(figure, x, y, words, size, colour, **style):
    figure.text(x / WIDTH, 1 - y / HEIGHT, words, size=size, color=colour, **style)


def main(demo, out):
    store = chipmill.open_store(Path(demo, "chips.zarr"))
    figure = Figure(figsize=(WIDTH / 100, HEIGHT / 100), dpi=100, facecolor=BACKGROUND)
    land = add_axes(figure, 0, 0, MAP_WIDTH, HEIGHT)
    draw_scenes(land, store)
    land.scatter(store["west"][:] + 80, store["north"][:] - 80, s=2.6, c="white", lw=0, alpha=0.8)
    draw_chips(figure, land, store)
    plate = {"facecolor": BACKGROUND, "edgecolor": "none", "alpha": 0.85, "pad": 6}
    caption = f"{len(store):,} points on a synthetic landscape"
    text(figure, 22, HEIGHT - 22, caption, 11, INK, bbox=plate)
    shape = f"tensors: {store['tensors'].shape}"
    text(figure, MAP_WIDTH + 42, 44, shape, 15, INK, family="monospace", weight="bold")
    figure.savefig(out, pil_kwargs={"quality": 84, "optimize": True})


if __name__ == "__main__":
    main(*sys.argv[1:])
