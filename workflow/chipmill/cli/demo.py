"""The demo command."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from chipmill.errors import InputError


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A new or empty folder, or an earlier demo's.")
    ] = Path("chipmill-demo"),
) -> None:
    """Run the whole job on a small synthetic landscape, offline."""
    from chipmill.demo.folder import POINTS, SCENES, write_inputs

    out = out.expanduser()
    write_inputs(out)

    from chipmill import extract
    from chipmill.views.report.page import report
    from chipmill.views.summary import summary

    chips = out / "chips.zarr"
    try:
        store = extract(out / POINTS, out / SCENES, chips)
    except InputError as error:
        if not chips.exists():
            raise
        # The demo has no --overwrite, since a store made with other settings is the user's.
        fault = str(error).partition("\nChoose another output")[0]
        raise InputError(
            f"{fault}\nMove {chips} away, or choose another folder with -o."
        ) from error
    title = "Demo: a synthetic coast"
    page = report(store, out / "report.html", title=title, overwrite=True)
    typer.echo(summary(store))
    typer.echo(_next_steps(chips, out / SCENES, page))


def _next_steps(chips: Path, scenes: Path, report: Path) -> str:
    store, scene = shlex.quote(str(chips)), shlex.quote(str(min(scenes.glob("*.SAFE"))))
    return f"""
The landscape and the points are synthetic; the job that cut them is the real one.

See the result in a browser:
  {report.resolve().as_uri()}

Then try:
  chipmill inspect {store} --row 5
  chipmill split {store} --block 1000
  chipmill preview {scene} -o scene.png
  chipmill run --points YOURS.csv --scenes YOUR_SCENES/ -o yours.zarr"""
