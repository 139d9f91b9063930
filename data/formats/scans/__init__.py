"""Medical scans in 2D or 3D: NIfTI, MGZ, NRRD, MetaImage, DICOM series, and labels as `.seg.nrrd`, SEG and RTSTRUCT.

Arrays are indexed as their file is, first axis fastest, and every grid is in RAS millimetres. A DICOM series is named
by a folder that holds only that series, or by any one of its files.
"""

from data.formats.scans.files import (
    VOLUME_SUFFIXES,
    itk_grid,
    read_grid,
    read_image,
    read_labels,
    scan_files,
    volume_stem,
    write_segments,
    write_volume,
)
from data.formats.scans.finding import FoundScan, channel_number, find_scans, group_channels
from data.formats.scans.grid import Grid, Reorientation, Volume

__all__ = [
    "VOLUME_SUFFIXES", "FoundScan", "Grid", "Reorientation", "Volume", "channel_number", "find_scans",
    "group_channels", "itk_grid", "read_grid", "read_image", "read_labels", "scan_files", "volume_stem",
    "write_segments", "write_volume",
]  # fmt: skip
