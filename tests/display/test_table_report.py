"""The report of a table from `chipmill zonal`, against pandas."""

import re

import geopandas as gpd
import numpy as np
import pytest
import shapely

import chipmill
from chipmill.display.report import series
from support.updates import GRID, Inputs
from support.viewing import Page, decode

MARKUP = '"><script>alert(1)</script>'
MONTHS = {"dates": "2023-01/2023-03", "every": "1M"}
OWN_DATES = {"date_column": "sown", "after": "60d", "every": "20d"}


@pytest.fixture
def fields(tmp_path):
    """Rye in the north-west, another crop in the south-east, and one field far away."""
    inputs = Inputs(tmp_path)
    for _ in range(3):
        inputs.add_month(cloud=0.8)
    inputs.write_layer("dem")
    corners = [(20 + 50 * n, 30) for n in range(5)] + [(450 + 50 * n, 560) for n in range(3)]
    frame = gpd.GeoDataFrame(
        {
            "crop": ["rye"] * 5 + [MARKUP] * 3 + ["rye"],
            "sown": ["2023-01-01", "2023-01-18"] * 4 + [None],
        },
        geometry=[
            shapely.box(GRID.c + x, GRID.f - y - 20, GRID.c + x + 30, GRID.f - y)
            for x, y in [*corners, (90_000, 0)]
        ],
        crs=32630,
    )
    frame.to_file(tmp_path / "fields.gpkg")
    return tmp_path / "fields.gpkg"


def tabulate(fields, client, name="table.parquet", **settings):
    out, dem = fields.with_name(name), {"dem": fields.with_name("dem.tif")}
    scenes = fields.with_name("scenes")
    return out, chipmill.zonal(
        fields, scenes, out, indices="ndvi", layer=dem, client=client, **settings
    )


def report(table, **options):
    return chipmill.report(table, table.with_suffix(".html"), **options).read_text("utf-8")


def curves(html):
    """Return the first chart's values for each class, read off its axis."""
    chart = html.split("<figure>")[1]
    levels = np.array(re.findall(r'd="M0 ([\d.]+)H520"/><text[^>]*>([-\d.]+)<', chart), float)
    slope, intercept = np.polyfit(*levels.T, 1)
    paths = re.findall(r'class="curve class\d" d="M([^h]*)h0"', chart)
    return [np.array(re.findall(r",([\d.]+)", path), float) * slope + intercept for path in paths]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("settings", "wide"),
    [
        (OWN_DATES, False),
        (MONTHS, False),
        (MONTHS, True),
        ({"every": "observation"}, False),
        (OWN_DATES, True),
    ],
)
def test_series_are_each_class_s_means(fields, client, monkeypatch, settings, wide):
    monkeypatch.setattr(series, "_BATCH_CELLS", 20)  # so that a batch ends within a sample
    table, lines = tabulate(fields, client, **settings)
    if wide:
        table, _ = tabulate(fields, client, "wide.parquet", wide=True, **settings)
    steps = lines.groupby("seq").cumcount() if "after" in settings else lines["time"]
    means = lines.groupby(["crop", steps]).ndvi_mean.mean().dropna()
    assert lines.ndvi_mean.isna().any()
    html = report(table)
    for found, crop in zip(curves(html), ("rye", MARKUP), strict=True):
        np.testing.assert_allclose(found, means[crop], atol=0.004)
    by_sample = lines.groupby(["crop", "seq"])[["ndvi_mean", "dem_mean"]].mean()
    for name, expected in by_sample.groupby("crop").mean().loc[["rye", MARKUP]].items():
        cells = re.search(f"<th>{name}</th>(.*)</tr>", html)[1]
        np.testing.assert_allclose(
            np.array(re.findall(r">([-\d.e]+)<", cells), float), expected, 0.006
        )
    assert "<script" not in html


@pytest.mark.slow
def test_the_map_shows_the_shapes_only_while_they_are_the_table_s(fields, client, cli, tmp_path):
    table, lines = tabulate(fields, client, composite="median")
    html = report(table)
    layers = {x["class"]: decode(x["href"]) for x in Page(html).find("shapes", "image")}
    (north, west), (south, east) = (np.nonzero(layers[f"class{n}"][..., 3]) for n in (0, 1))
    assert north.max() < south.min() and west.max() < east.min()
    assert len(north) / len(south) == pytest.approx(5 / 3, 0.05)
    assert np.ptp(west) / np.ptp(north) == pytest.approx(230 / 20, 0.1)
    assert "with a value: 1 sample" in html
    brightness = layers["values"][
        int(north.mean()), west.min() + np.ptp(west) * np.arange(15, 230, 50) // 230, 1
    ]
    known = lines.ndvi_mean[:5].dropna()
    assert (np.diff(brightness[known.sort_values().index].astype(int)) >= 0).all()

    (moved := tmp_path / "moved").mkdir()
    table, fields = (path.rename(moved / path.name) for path in (table, fields))
    assert 'id="map"' in report(table)
    gpd.read_file(fields)[::-1].to_file(fields)
    html = report(table)
    assert 'id="map"' not in html and "has changed since" in html
    fields.unlink()
    assert "nor beside the table" in report(table)

    lines.to_parquet(plain := tmp_path / "plain.parquet")
    (tmp_path / "cut.parquet").write_bytes(table.read_bytes()[:500])
    for arguments, message in [
        ([table, "--label", "kind"], "Your own columns are: crop, sown"),
        ([plain], "nor a table as `chipmill zonal` wrote it"),
        ([tmp_path / "cut.parquet"], "cannot be read as a table"),
        ([tmp_path / "table.csv"], "write a .parquet file"),
    ]:
        refused = cli("report", *arguments, "-o", tmp_path / "no.html")
        assert refused.code == 2 and message in refused.err
