"""For `benchmarks.gpu`: each recipe's large preset, on random weights and generated data of a realistic size."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image


class Case(NamedTuple):
    preset: str
    inputs: Callable  # (folder, is_toy) -> overrides
    toy: str  # the overrides that shrink it


def _dinov2_small(folder, is_toy):
    from transformers import Dinov2Config, Dinov2Model

    width, depth, heads = (8, 1, 2) if is_toy else (384, 12, 6)
    config = Dinov2Config(hidden_size=width, num_hidden_layers=depth, num_attention_heads=heads, image_size=518)
    Dinov2Model(config).save_pretrained(folder / "dinov2")
    return f"task.backbone={folder / 'dinov2'}"


def _save_blobs(path, side, seed, mask_path=None):
    """A smooth random photo, and where its red is high."""
    coarse = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    photo = Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)
    path.parent.mkdir(parents=True, exist_ok=True)
    photo.save(path)
    if mask_path:
        mask_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(photo)[..., 0] // 128).save(mask_path)


def _classes(folder, is_toy):
    for number in range(20 if is_toy else 160):
        _save_blobs(folder / f"data/{'ab'[number % 2]}/{number}.jpg", 32 if is_toy else 400, number)
    return [f"task.root={folder / 'data'}", _dinov2_small(folder, is_toy)]


def _masks(folder, is_toy):
    for number in range(20):
        photo, mask = folder / f"data/images/{number}.jpg", folder / f"data/masks/{number}.png"
        _save_blobs(photo, 64 if is_toy else 640, number, mask)
    return [f"task.root={folder / 'data'}", _dinov2_small(folder, is_toy)]


def _scans(folder, is_toy):
    """Balls in noise, in the Decathlon's layout."""
    import nibabel

    side, root = 20 if is_toy else 128, folder / "data"
    distance = np.linalg.norm(np.indices((side,) * 3, np.float32) / side - 0.5, axis=0)
    for number in range(5):
        label = (distance < 0.2 + 0.02 * number).astype(np.uint8)
        image = 100 * label + np.random.default_rng(number).integers(1, 50, label.shape, np.uint8)
        for part, values in {"imagesTr": image, "labelsTr": label}.items():
            (root / part).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, np.eye(4)).to_filename(root / part / f"ball{number}.nii")
    (root / "dataset.json").write_text(
        json.dumps({"modality": {"0": "MR"}, "labels": {"0": "background", "1": "ball"}})
    )
    return [f"task.root={root}"]


def _given(overrides):
    return lambda folder, is_toy: overrides.split()


CASES = {
    "image": Case("image/finetune", _classes, "task.image_size=28 train.batch_size=4"),
    "segmentation": Case("segmentation/finetune", _masks, "task.crop=56 task.widths=[4,4,4,8] train.batch_size=2"),
    "mesh": Case(
        "mesh/paper",
        _given(
            "task.body=anny task.pretrained=null task.train_sets=[synthetic_train] task.eval_sets=[synthetic] "
            "task.scoring.set_thresholds={} task.synthetic.width=320 task.synthetic.height=180 train.batch_size=6"
        ),
        "task.model.input_size=112 task.model.encoder_width=16 task.model.encoder_depth=4 task.model.encoder_heads=2 "
        "task.model.decoder_width=16 task.model.decoder_depth=1 task.model.queries=4 train.batch_size=2",
    ),
    "volume": Case("volume/decathlon_gpu", _scans, "task.model.widths=[4,8] task.plan.patch=[16,16,16]"),
    "lidar": Case(
        "lidar/semantickitti_minkunet34",
        _given(
            "task.dataset=simulated task.simulation.rings=64 task.simulation.columns=2048 "
            "task.simulation.train_scans=8 task.simulation.val_scans=1 train.batch_size=4"
        ),
        "task.model.width=0.125 task.model.depth=10 task.voxel_size=0.4 task.simulation.rings=16 "
        "task.simulation.columns=64 train.batch_size=2",
    ),
    "deform": Case(
        "deform/full",
        lambda folder, is_toy: [*_scans(folder, is_toy), "train.batch_size=2"],
        "task.grid.shape=[16,16,16] task.network.widths=[4,8] task.network.blocks=1 task.diffusion.control_grid=16 "
        "task.registration.steps=2",
    ),
    "fusion": Case(
        "fusion/demo",  # whose network is the published one
        _given(
            "task.demo.segmenter_scenes=1 task.demo.train_scenes=2 task.demo.val_scenes=1 task.demo.test_scenes=1 "
            "task.demo.segmenter_overrides=[train.max_steps=2,train.batch_size=2,eval.max_samples=1] "
            "task.prepare.sample_points=30000 task.prepare.points_per_file=16384"
        ),
        "task.demo.photos=3 task.demo.points=800",
    ),
}
