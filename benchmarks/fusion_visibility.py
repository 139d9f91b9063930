"""How many hidden points pass as visible, and how many visible ones are dropped, under each `task.prepare.occlusion`.

Surface models are made from real aerial LiDAR, and seen by a drone camera 30° off the vertical. The truth is a march
along each ray through the model. Synthetic villages, which have walls, crowns and poles, are checked by exact ray
casting. It takes seconds.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from data.fusion import synthetic
from data.fusion.cameras import Lens
from data.fusion.clouds import read_cloud
from data.fusion.ground import SolidGround
from data.fusion.options import PrepareOptions
from data.fusion.visibility import BlockedCloud

LENS = Lens(1368, 912, 912.0, 912.0, 684.0, 456.0)
MARCHED_POINTS = 4000  # for each camera


def surface_model(xyz, cell):
    """The highest point of each cell, with empty cells taken from the nearest, and single spikes removed."""
    index = ((xyz[:, :2] - xyz[:, :2].min(0)) / cell).astype(int)
    heights = np.full(index.max(0) + 1, -np.inf)
    np.maximum.at(heights, tuple(index.T), xyz[:, 2] - xyz[:, 2].min())
    nearest = ndimage.distance_transform_edt(np.isinf(heights), return_indices=True)[1]
    return ndimage.median_filter(heights[tuple(nearest)], 3)


def height_at(heights, cell, xy):
    return ndimage.map_coordinates(heights, xy.T / cell - 0.5, order=1, mode="nearest")


def march(heights, cell, points, centre, clearance):
    """Whether the model rises over `clearance` above each ray."""
    rays = (centre - points) / np.linalg.norm(centre - points, axis=1, keepdims=True)
    hidden = np.zeros(len(points), bool)
    for distance in np.arange(cell, np.ptp(heights) / rays[:, 2].min(), cell / 3):
        at = points + distance * rays
        inside = ((at[:, :2] > 0) & (at[:, :2] < cell * np.array(heights.shape))).all(1)
        hidden |= inside & (height_at(heights, cell, at[:, :2]) > at[:, 2] + clearance)
    return hidden


def survey(heights, cell, spacing, on_grid, clearance):
    """A cloud on the model, in rows or scattered, and (camera, rows, hidden) for four cameras."""
    rng, size = np.random.default_rng(1), cell * np.array(heights.shape)
    xy = spacing * (np.argwhere(np.ones(np.rint(size / spacing).astype(int))) + 0.5)
    xy = xy if on_grid else rng.uniform(0, size, xy.shape)
    xyz = np.column_stack([xy, height_at(heights, cell, xy)])
    views = []
    for heading in rng.uniform(0, np.pi / 2) + np.pi / 2 * np.arange(4):
        centre = xyz.mean(0) + np.array([58 * np.cos(heading), 58 * np.sin(heading), 100])
        camera = synthetic.look_at("", LENS, centre, xyz.mean(0))
        rows = rng.permutation(camera.project(xyz).rows)[:MARCHED_POINTS]
        views.append((camera, rows, march(heights, cell, xyz[rows], centre, clearance)))
    return xyz, views


def village(seed):
    rng = np.random.default_rng(seed)
    place, views = synthetic.Village(rng), []
    xyz = place.scan(rng, 30_000).xyz
    for pose in synthetic.fly_around(rng, 4):
        camera = type(pose)("", LENS, pose.rotation, pose.centre)
        rows = rng.permutation(camera.project(xyz).rows)[:MARCHED_POINTS]
        first = place.cast(np.broadcast_to(camera.centre, (len(rows), 3)), xyz[rows] - camera.centre).xyz
        views.append((camera, rows, np.linalg.norm(first - xyz[rows], axis=1) > 0.5))
    return xyz, views


def error_rates(xyz, views, solid, **options):
    cloud = BlockedCloud(xyz.copy(), 8192)
    ground = SolidGround(cloud.xyz) if solid else None
    found = [
        np.isin(rows, cloud.source_rows[cloud.visible(camera, PrepareOptions(**options), ground=ground)])
        for camera, rows, _ in views
    ]
    passed, hidden = np.concatenate(found), np.concatenate([view[2] for view in views])
    return passed[hidden].mean(), 1 - passed[~hidden].mean()


def compare(name, case):
    """(3 methods, 2 rates)."""
    rates = np.array([error_rates(*case, False), error_rates(*case, False, splat_cells=1), error_rates(*case, True)])
    show(name, rates)
    return rates


def show(name, rates):
    print(f"{name:40}{'   '.join(f'{passing:6.1%} {dropped:6.1%}' for passing, dropped in rates)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="+", type=Path, help="aerial LAS or LAZ tiles, in metres")
    parser.add_argument("--cell", type=float, default=0.8, help="of the surface model, in metres")
    parser.add_argument("--clearance", type=float, default=0.5, help="how deep under the model a ray may pass")
    args = parser.parse_args()
    models = {path.name: surface_model(read_cloud(path).xyz, args.cell) for path in args.clouds}
    print(f"{'Hidden that pass, visible dropped':40}{'points':>13}{'with splats':>16}{'surface':>16}")
    for spacing, kind in ((0.4, "grid"), (0.4, "scattered"), (0.8, "grid")):
        rates = [
            compare(name, survey(heights, args.cell, spacing, kind == "grid", args.clearance))
            for name, heights in models.items()
        ]
        show(f"  Mean, {kind} at {spacing} m", np.mean(rates, 0))
    show("  Mean of the villages", np.mean([compare(f"village {seed}", village(seed)) for seed in (201, 202)], 0))


if __name__ == "__main__":
    main()
