"""Draw the README's picture from a demo folder.

chipmill demo && python scripts/readme_picture.py chipmill-demo docs/images/demo.jpg
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from chipmill.cli.demo import story_pictures

figure = Figure(figsize=(16, 5.2), dpi=100, facecolor="#101816", layout="constrained")
for axes, (caption, picture) in zip(
    figure.subplots(1, 4), story_pictures(Path(sys.argv[1])), strict=True
):
    axes.imshow(picture)
    axes.set_title(caption, color="#f2f5f3", size=15)
    axes.set_axis_off()
figure.savefig(sys.argv[2], pil_kwargs={"quality": 84, "optimize": True})
