"""`chipmill run`, `zonal` and `predict`, whose flags are generated from the config's model."""

import inspect
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from chipmill.cli.help import add_command
from chipmill.progress import duration

# How help shows a value whose type does not say enough.
_METAVARS = {
    "LIST": ("bands", "fields", "indices", "mask_classes", "reduce"),
    "LIST|none": ("cloud_classes", "nodata"),
    "COLUMN": ("x", "y", "tile_column", "date_column", "start_column", "end_column"),
    "METRES": ("buffer", "cloud_buffer", "resolution"),
    "PIXELS": ("overlap", "size", "stride"),
    "DURATION": ("before", "after", "every"),
    "NAME": ("collection", "preset", "sheet"),
    "CRS": ("crs", "chip_crs"),
    "NUMBER": ("factor", "percentile", "quantification"),
    "ADDRESS": ("scheduler",),
    "API": ("stac",),
    "AXES": ("layout",),
    "BAND[:VALUES]": ("cloud_mask",),
    "CONDITION": ("where",),
    "FOLDER": ("cache",),
    "FORMAT": ("date_format",),
    "FRACTION": ("max_cloud",),
    "FROM/TO": ("dates",),
    "I/N": ("part",),
    "PATH": ("area", "out", "points", "scenes"),
    "PERCENT": ("max_scene_cloud",),
    "STORE": ("like",),
    "auto|N": ("offset",),
}
_REPEATABLE = ("scenes", "where", "indices")
# Help that takes the place of a key's description in one command.
_OWN_HELP = {
    ("run", "out"): "Write the store to this path, such as chips.zarr.",
    ("zonal", "out"): "Write the table to this .parquet, .csv or .gpkg file.",
    ("zonal", "max_cloud"): "Leave a step empty if more than this fraction of the shape is cloud, "
    "such as 0.2.",
    ("predict", "out"): "Write the map to this .tif file, or the table to this .parquet, .csv or "
    ".gpkg file.",
    ("predict", "size"): "Make each chip this many pixels wide and high. The default is 16, or 256 "
    "for an area if the model returns pixels or patches.",
}
_EXAMPLES = {
    "run": r"""
        # Cut a chip around each point from the scenes in a folder.
        chipmill run --points sites.csv --scenes scenes/ -o chips.zarr

        # Search a STAC API, and make a cloud-free chip for each month.
        chipmill run --points sites.csv --stac earth-search --dates 2023 \
            --every 1M --composite median --size 64 -o months.zarr

        # Cover an area with chips, with elevation and labels.
        chipmill run --area farm.gpkg --scenes scenes/ --size 128 \
            --layer dem=dem.tif --label crop=fields.gpkg:crop -o farm.zarr
    """,
    "zonal": r"""
        # Compute each field's mean NDVI for every ten days of a summer.
        chipmill zonal --points fields.gpkg --scenes scenes/ --index ndvi \
            --dates 2023-06/2023-08 --every 10d -o fields.parquet
    """,
    "predict": r"""
        # Map an area, with chips that are cut like the training store's.
        chipmill predict model.onnx --like train.zarr --area farm.gpkg \
            --scenes scenes/ --classes -o map.tif

        # Write a table with the model's output for each point.
        chipmill predict embed.py:model --points sites.csv --scenes scenes/ \
            --scale reflectance -o embeddings.parquet

        # Add the model's output to a store as a new field.
        chipmill predict embed.py:model --store chips.zarr --field embedding
    """,
}

_CONFIG_HELP = "Read settings from this YAML file. Flags override them."
_ConfigFile = Annotated[Path | None, typer.Argument(metavar="CONFIG", help=_CONFIG_HELP)]
_Layers = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SOURCE",
        help="Add other data on the same pixels, such as dem=dem.tif. You can give several. Set a "
        "key of a layer or a label with NAME.KEY=VALUE, as in dem.resampling=average.",
        rich_help_panel="Imagery",
    ),
]
_Labels = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=SOURCE[:COLUMN]",
        help="Add a layer of classes from a raster, or from a column of a vector file, such as "
        "crop=fields.gpkg:crop. You can give several.",
        rich_help_panel="Imagery",
    ),
]


def run(
    config: _ConfigFile = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Print how many samples have imagery, the store's size and the download's size, "
            "and write nothing.",
            rich_help_panel="Output",
        ),
    ] = False,
    layer: _Layers = None,
    label: _Labels = None,
    **settings: Any,
) -> None:
    """Cut a chip around each sample, and save the chips in a store.

    A sample is a point, line or polygon in your table, and its chip is the small square image
    around it. Give --points or --area, --scenes or --stac, and -o. If the job is interrupted, run
    the same command to resume it.
    """
    start = time.perf_counter()
    from chipmill import api

    settings |= {"layer": layer, "label": label}
    if dry_run:
        api.extract(config=config, dry_run=True, progress=False, **settings)
    elif (store := api.extract(config=config, progress=False, **settings)) is not None:
        from chipmill.display.summary import summary

        typer.echo(summary(store, time.perf_counter() - start))


def zonal(
    config: _ConfigFile = None,
    layer: _Layers = None,
    label: _Labels = None,
    **settings: Any,
) -> None:
    """Write a table of statistics for each sample and time step.

    The statistics summarise the pixels under each point, line or polygon. Give --points, --scenes
    or --stac, and -o. If the job is interrupted, run the same command to resume it.
    """
    start = time.perf_counter()
    from chipmill import api
    from chipmill.request import TableRequest

    done = api.write_table(TableRequest(None, config, settings | {"layer": layer, "label": label}))
    typer.echo(f"{done} It took {duration(time.perf_counter() - start)}.")


def predict(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="Apply this model. Give FILE.py:NAME, MODULE:NAME, a .pt2 or .onnx file, or a "
            "bundle from chipmill.save_model.",
        ),
    ],
    config: Annotated[Path | None, typer.Option(metavar="PATH", help=_CONFIG_HELP)] = None,
    layer: _Layers = None,
    label: _Labels = None,
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="STORE",
            help="Apply the model to the chips in this store, instead of cutting new ones.",
            rich_help_panel="Samples",
        ),
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="With --store, save the model's outputs as this field.",
            rich_help_panel="Output",
        ),
    ] = None,
    **settings: Any,
) -> None:
    """Apply a model to imagery, and write a map or a table.

    An --area gives a map, and --points give a table. The model gets the chips that chipmill run
    would cut with the same flags, but they are not saved. If the job is interrupted, run the same
    command to resume it.
    """
    start = time.perf_counter()
    from chipmill import api
    from chipmill.request import PredictionRequest

    settings |= {"layer": layer, "label": label}
    if store is None and field is None:
        done = api.write_prediction(model, PredictionRequest(model, None, config, settings))
    else:
        done = api.write_field(model, store, field, config, settings)
    typer.echo(f"{done} It took {duration(time.perf_counter() - start)}.")


def register(app: typer.Typer, *, with_config_flags: bool) -> None:
    for function in (run, zonal, predict):
        name = function.__name__
        flags = _config_flags(name) if with_config_flags else ()
        add_command(app, name, _with_flags(function, flags), _EXAMPLES[name])


def _with_flags(
    function: Callable[..., None], config_flags: Iterable[inspect.Parameter]
) -> Callable[..., None]:
    """Wrap a command in a signature that has the config's flags, since Typer reads them there."""

    def command(**arguments: Any) -> None:
        function(**arguments)

    argument, *own_flags, _settings = inspect.signature(function).parameters.values()
    command.__signature__ = inspect.Signature([argument, *config_flags, *own_flags])  # type: ignore[attr-defined]
    command.__doc__ = function.__doc__
    return command


def _config_flags(command: str) -> Iterator[inspect.Parameter]:
    """Values stay text here. The config checks them all, and reports every fault at once."""
    from chipmill.config.keys import KEYS_NOT_FOR, KEYS_WITHOUT_FLAG, TOPICS, flag_of
    from chipmill.config.model import TOP_LEVEL_FIELDS, choices

    topics = {key: topic for topic, keys in TOPICS.items() for key in keys}
    metavars = {key: metavar for metavar, keys in _METAVARS.items() for key in keys}

    def as_flag(quoted: re.Match[str]) -> str:
        return flag_of(quoted[1]) if quoted[1] in topics else quoted[1]

    for key, topic in topics.items():
        if key in KEYS_WITHOUT_FLAG:
            continue
        field = TOP_LEVEL_FIELDS[key]
        text = re.sub(r"`([^`]+)`", as_flag, field.description or "")
        if words := choices(field.annotation):
            text += f" Choices: {', '.join(words)}."
        if field.annotation is not bool and field.default not in (None, ()):
            text += f" [default: {_as_typed(field.default)}]"
        names = {"out": ["-o", "--out"], "clip": ["--clip/--no-clip"]}.get(key, [flag_of(key)])
        option = typer.Option(
            *names,
            metavar="CHOICE" if words else metavars.get(key, "N"),
            help=_OWN_HELP.get((command, key), text),
            show_default=False,
            rich_help_panel=topic,
            # The other commands' flags are hidden, not absent, so that their refusal can say why.
            hidden=key in KEYS_NOT_FOR[command],
        )
        kind: Any = list[str] if key in _REPEATABLE else str
        yield inspect.Parameter(
            key,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=None,
            annotation=Annotated[(bool if field.annotation is bool else kind) | None, option],
        )


def _as_typed(default: Any) -> str:
    return ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
