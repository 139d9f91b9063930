import warnings

import rasterio

PLACE = {"crs": "EPSG:32632", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)}


def write_raster(path, bands, place=PLACE, driver="GTiff", **options):
    """`bands` is (count, height, width)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(path, "w", driver, width, height, count, dtype=bands.dtype, **place, **options) as file,
    ):
        file.write(bands)
    return path
