"""Small inputs whose right answers are known."""

import laspy
import numpy as np
import torch
from PIL import Image

from data.formats import las
from data.fusion.batch_files import CUE_NAMES
from data.fusion.cameras import Camera, Lens
from data.fusion.metashape import write_calibration
from data.fusion.omega_phi_kappa import write_poses
from engines import Engine, load_config

UTM = np.array([2_600_000.0, 5_200_000.0, 400.0])
LENS = Lens(64, 48, 40.0, 40.0, 32.0, 24.0)
LOOKING_DOWN = np.diag([1.0, -1.0, -1.0])
TINY = ["task.transformer={width: 8, layers: 1, heads: 2, feed_forward: 8}", "task.max_views=4", "log.trackers=[]"]


def batch(seed=0, points=40, views=4, classes=3, **changes):
    """A batch file's contents. The view with the smallest `angle` is right, and the others are random."""
    generator = torch.Generator().manual_seed(seed)
    target = torch.randint(classes, (points,), generator=generator)
    mask = torch.arange(views) < torch.randint(views + 1, (points, 1), generator=generator)
    cues = torch.rand(points, views, len(CUE_NAMES), generator=generator)
    best = cues[..., 0].masked_fill(~mask, 9).argmin(1)
    logits = 3 * torch.randn(points, views, classes, generator=generator)
    logits[torch.arange(points), best, target] += 15
    contents = {
        "visibility": cues * mask[..., None],
        "logits": (logits.softmax(2) * mask[..., None]).half(),
        "mask": mask,
        "target": target,
        "coords_int": torch.randint(100_000, (points, 3), generator=generator, dtype=torch.int32),
        "coords_scale": torch.tensor(0.001, dtype=torch.float64),
        "coords_offset": torch.from_numpy(UTM),
        "tile_name": f"tile_{seed}",
        "source_path": "gone.las",
    }
    return {key: value for key, value in (contents | changes).items() if value is not None}


def save(folder, *batches):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{index:02}.pt" for index in range(len(batches))]
    for path, contents in zip(paths, batches, strict=True):
        torch.save(contents, path)
    return paths


def engine(mode, root, run_dir, *overrides, preset="fusion/scenes", **options):
    config = load_config(preset, [f"task.root={root}", *TINY, *overrides])
    return Engine(config, mode, run_dir=run_dir, **options)


def infer(folder, output, *overrides):
    config = load_config("fusion/mean", overrides)
    lines = Engine(config, "infer", run_dir=output, input_dir=folder, output_dir=output).infer()
    return lines, [laspy.read(output / line["outputs"]["cloud"]) for line in lines if "error" not in line]


def field_scene(folder, points=600, photos=3):
    """Flat ground, class 0 west of x = 0 and 1 east of it, under cameras 10, 11, ... m up. The first 5 points lie
    outside every photo. Returns the points and their classes."""
    rng = np.random.default_rng(0)
    xyz = np.column_stack([rng.uniform(0.5, 4, points) * rng.choice([-1, 1], points), rng.uniform(-4, 4, points)])
    xyz[:5, 1] += 100
    labels = (xyz[:, 0] > 0).astype(np.uint8)
    xyz = np.column_stack([xyz, np.zeros(points)]).round(3) + UTM
    cameras = [Camera(f"p{i}", LENS, LOOKING_DOWN, UTM + np.array([0, 0, 10 + i])) for i in range(photos)]
    for name in ("images", "scores", "pose"):
        (folder / name).mkdir(parents=True)
    for index, camera in enumerate(cameras):
        Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).save(folder / f"images/{camera.name}.png")
        east = np.broadcast_to(np.where(np.arange(64) >= 32, 0.9 - index / 10, 0.1), (48, 64))
        np.save(folder / f"scores/{camera.name}.npy", np.stack([1 - east, east]).astype(np.float32))
    write_poses(folder / "pose/poses.txt", cameras)
    write_calibration(folder / "pose/lens.xml", LENS)
    las.write_points(
        folder / "cloud.las", xyz, {"ground_truth": labels, "intensity": np.arange(points, dtype=np.uint16)}
    )
    return xyz, labels
