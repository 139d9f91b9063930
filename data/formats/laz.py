"""Decompressing a LAZ file's point records. It runs `isolated`."""

from collections.abc import Iterator
from pathlib import Path

import lazrs


def decompressed(path: Path, start: int, scheme: bytes, count: int, chunk_points: int) -> Iterator[bytearray]:
    """`start` is the first point's position in the file, and `scheme` the content of its LASzip record."""
    with path.open("rb") as file:
        file.seek(start)
        try:
            fill = lazrs.ParLasZipDecompressor(file, scheme).decompress_many
        except lazrs.LazrsError:  # it uses every core, but needs the table of chunks that older files lack
            import laszip

            file.seek(0)
            fill = laszip.LasUnZipper(file).decompress_into
        size = lazrs.LazVlr(scheme).item_size()
        for done in range(0, count, chunk_points):
            records = bytearray(size * min(chunk_points, count - done))
            fill(records)
            yield records
