"""Read a table in any of the forms that people have."""

from chipmill.formats.tables.read import read_table
from chipmill.formats.tables.seq import read_seq
from chipmill.formats.tables.table import Table

__all__ = ["Table", "read_seq", "read_table"]
