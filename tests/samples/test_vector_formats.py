import gzip
import json
import shutil
import sqlite3
import zipfile
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import shapely

from chipmill.errors import InputError
from chipmill.model.scene import File
from chipmill.samples.areas import Area
from chipmill.samples.features import holds_shapes, read_features, vector_files
from chipmill.samples.tables import read_table
from support.server import serve

BOXES = shapely.box([11, 12], 46, [11.1, 12.1], 46.2)
DRIVERS = {
    "kml": "LIBKML",
    "kmz": "LIBKML",
    "gml": "GML",
    "gdb": "OpenFileGDB",
    "tab": "MapInfo File",
    "mif": "MapInfo File",
    "sqlite": "SQLite",
    "shp": "ESRI Shapefile",
}
POINT = "<Placemark><Point><coordinates>11.5,46.5,300</coordinates></Point></Placemark>"
POLYGON = (
    "<Placemark><Polygon><outerBoundaryIs><LinearRing><coordinates>11,46,0 12,46,0 12,47,0 11,46,0"
    "</coordinates></LinearRing></outerBoundaryIs></Polygon></Placemark>"
)


def write(path, shapes=BOXES):
    path.parent.mkdir(exist_ok=True)
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapes),
        [np.array(["wheat", "maïs"], object)],
        ["crop"],
        driver=DRIVERS[path.suffix[1:]],
        geometry_type=shapes[0].geom_type,
        crs="EPSG:4326",
    )
    return path


def kml(path, **folders):
    body = "".join(f"<Folder><name>{name}</name>{text}</Folder>" for name, text in folders.items())
    path.write_text(
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}</Document></kml>'
    )
    return path


def assert_fields(path):
    assert holds_shapes(File(location=str(path), any_kind=True))
    features, classes = read_features([path], "crop", None)
    assert [classes[value - 1] for value in features.values] == ["wheat", "maïs"]
    assert features.crs in ("EPSG:4326", "OGC:CRS84")
    np.testing.assert_allclose(shapely.bounds(features.shapes), shapely.bounds(BOXES), atol=1e-6)


@pytest.mark.parametrize("suffix", DRIVERS)
def test_a_format_gives_its_shapes_alone_in_a_folder_and_in_a_zip(tmp_path, suffix):
    path = write(tmp_path / "fields" / f"a.{suffix}")
    (tmp_path / "fields" / "README.txt").write_text("Fields")
    (tmp_path / "fields" / "metadata.xml").write_text("<metadata/>")
    (tmp_path / "fields" / "Thumbs.db").write_bytes(bytes(100))
    assert_fields(path)
    files = [File(location=str(x), any_kind=True) for x in path.parent.rglob("*") if x.is_file()]
    assert [file.location for file in vector_files(files)] == [str(path)]
    shutil.make_archive(tmp_path / "fields", "zip", tmp_path, "fields")
    assert_fields(tmp_path / "fields.zip")


@pytest.mark.parametrize("suffix", ["kml", "gml", "gdb"])
def test_a_format_gives_its_points(tmp_path, suffix):
    table = read_table(write(tmp_path / f"a.{suffix}", shapely.points([11, 12], [46, 47])))
    np.testing.assert_allclose(table.columns["geometry_x"], [11, 12])
    np.testing.assert_allclose(table.columns["geometry_y"], [46, 47])


def test_a_gzipped_gml_is_read(tmp_path):
    (tmp_path / "b.gml.gz").write_bytes(gzip.compress(write(tmp_path / "a.gml").read_bytes()))
    assert_fields(tmp_path / "b.gml.gz")


def test_the_folder_of_a_kml_is_chosen_by_what_it_holds(tmp_path):
    overlay = "<GroundOverlay><LatLonBox><north>9</north><east>9</east></LatLonBox></GroundOverlay>"
    path = kml(tmp_path / "a.kml", empty="", pins=POINT, sites=POLYGON + overlay)
    assert read_table(path).columns["geometry_x"].to_pylist() == [11.5]
    assert Area.read(path, None, None).shape.area == 0.5
    path = kml(path, north=POLYGON, south=POLYGON)
    with pytest.raises(InputError, match="the layers north, south"):
        Area.read(path, None, None)
    assert Area.read(path, "south", None).shape.area == 0.5


def test_a_gpx_gives_its_waypoints(tmp_path):
    (tmp_path / "a.gpx").write_text('<gpx version="1.1"><wpt lat="46" lon="11"/></gpx>')
    assert read_table(tmp_path / "a.gpx").columns["geometry_y"].to_pylist() == [46]


def test_esri_json_is_read(tmp_path):
    document = {
        "geometryType": "esriGeometryPoint",
        "spatialReference": {"wkid": 32632},
        "fields": [{"name": "n", "type": "esriFieldTypeInteger"}],
        "features": [{"attributes": {"n": 1}, "geometry": {"x": 5e5, "y": 5e6}}],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    table = read_table(tmp_path / "a.json")
    assert (table.geometry.crs, table.columns["geometry_x"].to_pylist()) == ("EPSG:32632", [5e5])


@pytest.mark.parametrize("kind", ["Unknown", "MultiSurface"])
def test_arcs_become_lines_among_other_shapes(tmp_path, kind):
    circle = "MULTISURFACE(CURVEPOLYGON(CIRCULARSTRING(-50 0,0 50,50 0,0 -50,-50 0)))"
    square = "MULTIPOLYGON(((0 0,2 0,2 2,0 2,0 0)))"
    (tmp_path / "a.csv").write_text(f'WKT,n\n"{square}",1\n,2\n"{circle}",3\n"{square}",4\n')
    with pyogrio.open_arrow(tmp_path / "a.csv", columns=["n"]) as (meta, rows):
        name = meta["geometry_name"] or "wkb_geometry"
        pyogrio.write_arrow(
            rows, tmp_path / "a.gpkg", geometry_name=name, geometry_type="Unknown", crs="EPSG:32632"
        )
    with closing(sqlite3.connect(tmp_path / "a.gpkg")) as database, database:
        stated = "GEOMETRY" if kind == "Unknown" else kind.upper()
        database.execute("UPDATE gpkg_geometry_columns SET geometry_type_name = ?", [stated])
    features, _ = read_features([tmp_path / "a.gpkg"], "n", None)
    assert features.values.tolist() == [1, 3, 4]
    np.testing.assert_allclose(shapely.area(features.shapes), [4, np.pi * 50**2, 4], rtol=1e-3)


def test_a_gml_fetches_no_schema_and_leaves_no_file(tmp_path):
    with serve(tmp_path) as server:
        link = server.url("wfs") + "?SERVICE=WFS&amp;REQUEST=DescribeFeatureType&amp;TYPENAME=a:b"
        (tmp_path / "a.gml").write_text(
            '<wfs:FeatureCollection xmlns:wfs="http://www.opengis.net/wfs" xmlns:a="urn:a" '
            'xmlns:gml="http://www.opengis.net/gml" '
            'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" '
            f'xsi:schemaLocation="urn:a {link}"><gml:featureMember><a:b><a:place><gml:Point>'
            "<gml:coordinates>11,46</gml:coordinates></gml:Point></a:place></a:b>"
            "</gml:featureMember></wfs:FeatureCollection>"
        )
        assert read_table(tmp_path / "a.gml").columns["geometry_x"].to_pylist() == [11]
        assert not server.requests
        assert [path.name for path in tmp_path.iterdir()] == ["a.gml"]
        pyogrio.list_layers(tmp_path / "a.gml")
        assert server.requests


@pytest.mark.parametrize("suffix", ["kml", "kmz", "gml"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:-150])
    with pytest.raises(InputError, match=rf"a\.{suffix} cannot be read"):
        read_table(path)


def test_a_geodatabase_that_is_cut_short_is_refused(tmp_path):
    table = write(tmp_path / "a.gdb") / "a00000009.gdbtable"
    table.write_bytes(table.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"a\.gdb cannot be read"):
        read_table(tmp_path / "a.gdb")


def test_a_kmz_that_expands_too_far_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("chipmill.samples.tables.unpack.ALWAYS_ALLOWED", 0)
    with zipfile.ZipFile(tmp_path / "a.kmz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("doc.kml", " " * 10**6)
    with pytest.raises(InputError, match="expands to more than"):
        read_table(tmp_path / "a.kmz")


def test_text_with_the_suffix_of_mapinfo_is_still_text(tmp_path):
    (tmp_path / "a.tab").write_text("lon\tlat\n11\t46\n")
    assert read_table(tmp_path / "a.tab").header == ("lon", "lat")


def test_a_star_joins_the_folders_of_a_kml(tmp_path):
    path = kml(tmp_path / "a.kml", north=POLYGON, pins=POINT, south=POLYGON, stops=POINT)
    with pytest.raises(InputError, match=r"--sheet '\*' takes them all"):
        read_table(path)
    assert len(read_table(path, sheet="*")) == len(read_table(path, sheet="*", polygons=True)) == 2


def test_a_kmz_that_gdal_cannot_open_is_not_called_a_workbook(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.kmz", "w") as archive:
        archive.writestr("notes.txt", "no shapes")
    with pytest.raises(InputError, match="cannot open this KMZ"):
        read_table(path)


@pytest.mark.sweep
@pytest.mark.parametrize("shapes", [BOXES, shapely.points([11.25, 12.25], 46.125)])
def test_a_truncated_mif_never_gives_other_shapes(tmp_path, shapes):
    path = write(tmp_path / "a.mif", shapes)
    whole = path.read_bytes()
    for size in range(whole.index(b"\nData"), len(whole) + 1):
        path.write_bytes(whole[:size])
        try:
            features, _ = read_features([path], "crop", None)
        except InputError:
            assert size < len(whole)
        else:
            assert len(features.shapes) == 2, whole[:size]
            assert shapely.equals(features.shapes, shapes).all(), whole[:size]
