"""`chipmill import` and `chipmill export`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from chipmill.errors import InputError


def register(app: typer.Typer) -> None:
    app.command("export")(export)


def export(
    store: Annotated[Path, typer.Argument(help="The store to read.")],
    out: Annotated[str, typer.Argument(help="A .npz or .npy file, or a folder with --format.")],
    kind: Annotated[
        str | None, typer.Option("--format", help="tfrecord or geotiff, for a folder.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="Only train, val or test.")] = None,
    rows: Annotated[str | None, typer.Option(help="Only these SEQs, such as 5,2,10-19.")] = None,
    fields: Annotated[
        str | None, typer.Option(help="Only these fields or columns, such as tensors,status.")
    ] = None,
    records_per_file: Annotated[int, typer.Option(help="For TFRecords.")] = 500,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier export.")
    ] = False,
) -> None:
    """Write a store as NumPy files, TFRecords or GeoTIFFs."""
    from chipmill.exporters import outputs
    from chipmill.store.reading import open_store

    opened = open_store(store)
    written = outputs.export(
        opened,
        out,
        format=kind,
        split=split,
        rows=None if rows is None else _rows(rows, len(opened)),
        fields=None if fields is None else [name.strip() for name in fields.split(",")],
        records_per_file=records_per_file,
        overwrite=overwrite,
    )
    typer.echo(f"Wrote {written}")


def _rows(text: str, count: int) -> list[int]:
    rows: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if first > last:
            raise InputError(f"--rows: {part!r} is not a SEQ or a range. Write it as 5,2,10-19.")
        if last >= count:
            raise InputError(f"--rows: there is no row {last}. The rows are 0 to {count - 1}.")
        rows += range(first, last + 1)
    return rows
