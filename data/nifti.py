"""The names that `data.scans` was first released under."""

from data.scans.files import VOLUME_SUFFIXES, read_grid, read_image, read_labels, volume_stem, write_volume
from data.scans.grid import MAX_VALUES, Grid, Reorientation, Volume

__all__ = [
    "MAX_VALUES", "VOLUME_SUFFIXES", "Grid", "Reorientation", "Volume",
    "read_grid", "read_image", "read_labels", "volume_stem", "write_volume",
]  # fmt: skip
