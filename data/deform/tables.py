"""Names that were first released in this module."""

from data.deform.landmarks import read_points
from data.tables import HEADER_SEARCH_ROWS, MAX_BYTES, listed_path, read_table

__all__ = ["HEADER_SEARCH_ROWS", "MAX_BYTES", "listed_path", "read_points", "read_table"]
