"""Read a table in any of the forms that people have."""

from chipmill.samples.tables.read import read_table
from chipmill.samples.tables.seq import read_seq
from chipmill.samples.tables.table import Table

__all__ = ["Table", "read_seq", "read_table"]
