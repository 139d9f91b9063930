"""Turn scenes (photos, poses, a cloud and 2D scores) into batch files. Rerun it to go on after an interruption."""

import dataclasses
import json
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from data.file_lists import require_folder
from data.fusion.batch_files import write_batch_file
from data.fusion.options import PrepareOptions
from data.fusion.scene_views import SceneViews, aligned_views
from data.fusion.scenes import Scene, open_scene, split_scenes
from data.split_names import SPLITS
from engines import Parser, UserError, load_config
from engines.files import digest, staged
from funcs.fusion.pictures import alignment_picture
from funcs.fusion.segmenter import TrainedSegmenter
from funcs.fusion.settings import FusionSettings

logger = logging.getLogger("stepkeel.fusion")

_PLACES = ("images", "scores", "cameras", "calibration", "cloud", "segmenter")


def prepare_scenes(
    root: Path,
    output: Path,
    options: PrepareOptions,
    class_names: Sequence[str] = (),
    default_split: str = "train",
    exclusive: bool = False,
) -> list[dict[str, Any]]:
    """Write `<output>/<split>/*.pt`, with each scene's report and picture in `<output>/reports/<split>/`.

    Returns the reports. A scene is skipped when its files and the options are as they were. Scenes prepared into
    `output` earlier stay, unless `exclusive` is set.
    """
    scenes = [(split, open_scene(folder, options)) for split, folder in split_scenes(root, options, default_split)]
    segmenter = TrainedSegmenter(options.segmenter) if options.segmenter else None
    names = list(class_names or (segmenter.class_names if segmenter else []))
    jobs = [_SceneJob(scene, split, output, options, segmenter, names) for split, scene in scenes]
    output.mkdir(parents=True, exist_ok=True)
    with FileLock(output / ".lock"):
        if exclusive:
            wanted = {(job.split, job.place) for job in jobs}
            for path in list(output.glob("reports/*/*.json")):
                if (path.parent.name, json.loads(path.read_text())["folder"]) not in wanted:
                    _withdraw(output, path.parent.name, path.stem)
        reports = [job.run() for job in jobs]
        shutil.rmtree(output / ".work", ignore_errors=True)
    return reports


def _withdraw(output: Path, split: str, scene_name: str) -> None:
    ours = re.compile(re.escape(scene_name) + r"\.\d{4,}\.\d{3,}\.pt")
    for path in list((output / split).glob("*.pt")):
        if ours.fullmatch(path.name):
            path.unlink()
    for suffix in ("png", "json"):
        (output / "reports" / split / f"{scene_name}.{suffix}").unlink(missing_ok=True)


def summary(name: str, report: dict[str, Any]) -> str:
    lines = [
        f"{name}: {report['coverage']:.1%} of {report['points']:,} points seen, {report['mean_views']:.1f} views each, "
        f"from {report['photos_used']} photos"
        + ("" if report["labelled"] else "; no labels (task.prepare.label_field)")
    ]
    return "\n  ".join([*lines, *report["warnings"], *left_out(report)])


def left_out(report: dict[str, Any]) -> list[str]:
    return [
        f"Left out, {cause.replace('_', ' ')} ({len(names)}): {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
        for cause, names in report["unmatched"].items()
    ]


@dataclasses.dataclass
class _SceneJob:
    """A scene's files are built in a work folder and moved into place together; its report marks it as done."""

    scene: Scene
    split: str
    output: Path
    options: PrepareOptions
    segmenter: TrainedSegmenter | None
    class_names: list[str]

    @property
    def name(self) -> str:
        return self.scene.folder.resolve().name

    @property
    def place(self) -> str:
        return os.path.relpath(self.scene.folder.resolve(), self.output.resolve())

    def run(self) -> dict[str, Any]:
        signature, report = self._signature(), self._stored_report(self.split)
        is_whole = report and all((self.output / self.split / name).exists() for name in report["files"])
        if report and is_whole and report["signature"] == signature:
            if report["warnings"]:
                logger.warning(summary(self.name, report))
            return report
        if report and report["folder"] != self.place and (self.output / report["folder"]).exists():
            raise UserError(
                f"{self.output / self.split} already holds a scene named {self.name}, from {report['folder']}. "
                f"Rename {self.scene.folder}, or delete {self._report_path(self.split)} to replace that scene."
            )
        work = self.output / ".work" / signature
        work.mkdir(parents=True, exist_ok=True)
        views = aligned_views(self.scene, self.options, work, self.segmenter, len(self.class_names))
        files = [
            path
            for index in views.progress(range(len(views.cloud.tiles)), "writing")
            for path in self._tile(views, index, work)
        ]
        report = {"folder": self.place} | views.report()
        report |= {"options": self._method(), "signature": signature, "files": [path.name for path in files]}
        (work / "report.json").write_text(json.dumps(report, indent=1))
        alignment_picture(views).save(work / "alignment.png", compress_level=1)
        self._publish(work, files)
        logger.log(
            logging.WARNING if report["unmatched"] or report["warnings"] else logging.INFO, summary(self.name, report)
        )
        return report

    def _method(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self.options).items() if key not in _PLACES}

    def _signature(self) -> str:
        # Sizes alone would miss score maps that a better network wrote again.
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in self.scene.files()]
        network = self.segmenter.identity if self.segmenter else None
        inputs = [self.split, files, self.scene.unmatched, network, self._method(), self.class_names]
        return digest(json.dumps(inputs))[:16]

    def _report_path(self, split: str) -> Path:
        return self.output / "reports" / split / f"{self.name}.json"

    def _stored_report(self, split: str) -> dict[str, Any] | None:
        path = self._report_path(split)
        return json.loads(path.read_text()) if path.exists() else None

    def _tile(self, views: SceneViews, index: int, work: Path) -> list[Path]:
        """Each file is a random draw from its tile, so that a training step meets several classes."""
        folder = work / f"tile_{index}"
        if not folder.exists():
            contents = views.tile(index) | ({"class_names": self.class_names} if self.class_names else {})
            order = np.random.default_rng(index).permutation(len(contents["mask"]))
            with staged(folder) as unfinished:
                unfinished.mkdir()
                for part, rows in enumerate(np.array_split(order, -(-len(order) // self.options.points_per_file))):
                    name = f"{self.name}.{index:04}.{part:03}.pt"
                    write_batch_file(unfinished / name, contents, torch.from_numpy(rows))
        return sorted(folder.iterdir())

    def _publish(self, work: Path, files: list[Path]) -> None:
        for split in {*SPLITS, self.split}:  # a scene that changed its split must not stay in the old one
            old = self._stored_report(split)
            if split == self.split or (old and old["folder"] == self.place):
                _withdraw(self.output, split, self.name)
        report = self._report_path(self.split)
        for folder in (self.output / self.split, report.parent):
            folder.mkdir(parents=True, exist_ok=True)
        # Out of the work folder's reach first: a tile that is half moved must not look finished to the next run.
        moving = work.with_name(f"{work.name}.moving")
        shutil.rmtree(moving, ignore_errors=True)
        work.rename(moving)
        for path in files:
            shutil.move(moving / path.relative_to(work), self.output / self.split / path.name)
        shutil.move(moving / "alignment.png", report.with_suffix(".png"))
        shutil.move(moving / "report.json", report)
        shutil.rmtree(moving)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("stepkeel fusion prepare", __doc__)
    parser.add_argument("--input_dir", required=True, help="a scene, or a folder of scenes")
    parser.add_argument(
        "--output_dir", required=True, type=Path, help="gets the batch files; train with it as task.root"
    )
    parser.add_argument("--config", default="fusion/scenes", help="a fusion preset or file (default: %(default)s)")
    parser.add_argument("--split", default="train", choices=SPLITS, help="for scenes that have none of their own")
    parser.add_argument("overrides", nargs="*", metavar="task.prepare.key=value")
    args = parser.parse(arguments)
    settings = load_config(args.config, args.overrides).task
    if not isinstance(settings, FusionSettings):
        raise UserError(f"--config {args.config} is not a fusion config. Use fusion/scenes, or one based on it.")
    root = require_folder(args.input_dir, "--input_dir", "scenes")
    reports = prepare_scenes(root, args.output_dir, settings.prepare, settings.class_names, args.split)
    print(
        f"{sum(len(report['files']) for report in reports)} batch files of {len(reports)} scene(s) are in "
        f"{args.output_dir}. Check the alignment pictures in {args.output_dir / 'reports'}."
    )
