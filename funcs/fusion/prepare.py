"""Turn scenes (photos, poses, a cloud and 2D scores) into batch files. Rerun it to go on after an interruption."""

import dataclasses
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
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
from engines.files import Written, content_digests, digest, file_digest, staged, unused_path
from funcs.fusion.pictures import alignment_picture
from funcs.fusion.segmenter import TrainedSegmenter
from funcs.fusion.settings import FusionSettings

logger = logging.getLogger("stepkeel.fusion")

_PLACES = ("images", "scores", "cameras", "calibration", "cloud", "segmenter")
_WORK = ".stepkeel/work"


def prepare_scenes(
    root: Path,
    output: Path,
    options: PrepareOptions,
    class_names: Sequence[str] = (),
    default_split: str = "train",
    exclusive: bool = False,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Write `<output>/<split>/*.pt`, with each scene's report and picture in `<output>/reports/<split>/`.

    Returns the reports. A scene is skipped when its files and the options are as they were. Scenes prepared into
    `output` earlier stay, unless `exclusive` is set. `overwrite` skips none, and keeps no changed file.
    """
    scenes = [(split, open_scene(folder, options)) for split, folder in split_scenes(root, options, default_split)]
    segmenter = TrainedSegmenter(options.segmenter) if options.segmenter else None
    names = list(class_names or (segmenter.class_names if segmenter else []))
    output.mkdir(parents=True, exist_ok=True)
    with FileLock(output / ".lock"):
        folder = _OutputFolder(output, overwrite)
        jobs = [_SceneJob(scene, split, folder, options, segmenter, names) for split, scene in scenes]
        wanted = {(job.split, job.place) for job in jobs}
        for path in list(output.glob("reports/*/*.json")) if exclusive else ():
            report = folder.report(path.parent.name, path.stem)
            if report and (path.parent.name, report["folder"]) not in wanted:
                folder.withdraw(path.parent.name, path.stem)
        reports = [job.run() for job in jobs]
        shutil.rmtree(output / _WORK, ignore_errors=True)
    if folder.aside.exists():
        logger.warning(f"Files that were in the way, and not as Stepkeel wrote them, are now in {folder.aside}.")
    return reports


class _OutputFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite, self._written = path, overwrite, Written(path)
        self.aside = unused_path(path / ".kept")

    def report(self, split: str, scene_name: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):
            found = json.loads((self.path / f"reports/{split}/{scene_name}.json").read_text())
            return found if isinstance(found, dict) and found.keys() >= {"folder", "signature", "files"} else None
        return None

    def withdraw(self, split: str, scene_name: str) -> None:
        """Deletes a scene's files. Any that is not as it was written goes to a hidden folder, which nothing reads."""
        pattern = re.compile(re.escape(scene_name) + r"\.\d{4,}\.\d{3,}\.pt")
        names = [f"reports/{split}/{scene_name}.{suffix}" for suffix in ("json", "png")]
        names += [f"{split}/{path.name}" for path in (self.path / split).glob("*.pt") if pattern.fullmatch(path.name)]
        for name in names:
            if self.overwrite or self._written.is_free(name):
                (self.path / name).unlink(missing_ok=True)
            else:
                (self.aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path / name, self.aside / name)

    def add(self, files: Mapping[str, Path]) -> None:
        """Moves each here under its name, in their order."""
        self._written.add({name: file_digest(path) for name, path in files.items()})
        for name, path in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, self.path / name)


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
    output: _OutputFolder
    options: PrepareOptions
    segmenter: TrainedSegmenter | None
    class_names: list[str]

    @property
    def name(self) -> str:
        return self.scene.folder.resolve().name

    @property
    def place(self) -> str:
        return os.path.relpath(self.scene.folder.resolve(), self.output.path.resolve())

    def run(self) -> dict[str, Any]:
        output, signature, report = self.output.path, self._signature(), self.output.report(self.split, self.name)
        is_whole = report and all((output / self.split / name).exists() for name in report["files"])
        if report and is_whole and report["signature"] == signature and not self.output.overwrite:
            if report["warnings"]:
                logger.warning(summary(self.name, report))
            return report
        if report and report["folder"] != self.place and self._is_another_scene(report):
            raise UserError(
                f"{output / self.split} already holds a scene named {self.name}, from {report['folder']}. Rename "
                f"{self.scene.folder}, or pass --overwrite to replace that scene."
            )
        work = output / _WORK / signature
        work.mkdir(parents=True, exist_ok=True)
        views = aligned_views(self.scene, self.options, work, self.segmenter, len(self.class_names))
        files = [
            path
            for index in views.progress(range(len(views.cloud.tiles)), "writing")
            for path in self._tile(views, index, work)
        ]
        report = {"folder": self.place, "split": self.split} | views.report()
        report |= {"options": self._method(), "origin": self._origin, "signature": signature}
        report["files"] = [path.name for path in files]
        (work / "report.json").write_text(json.dumps(report, indent=1))
        alignment_picture(views).save(work / "alignment.png", compress_level=1)
        self._publish(work, files)
        logger.log(
            logging.WARNING if report["unmatched"] or report["warnings"] else logging.INFO, summary(self.name, report)
        )
        return report

    def _method(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self.options).items() if key not in _PLACES}

    def _is_another_scene(self, report: dict[str, Any]) -> bool:
        return not self.output.overwrite and (self.output.path / report["folder"]).exists()

    @cached_property
    def _origin(self) -> str:
        """Of what the files are made from, wherever that lies."""
        return digest(*content_digests(self.scene.files()), self.segmenter.identity if self.segmenter else "")[:16]

    def _signature(self) -> str:
        places = [str(path.resolve()) for path in self.scene.files()]  # batch files name their cloud
        inputs = [self.split, places, self._origin, self.scene.unmatched, self._method(), self.class_names]
        return digest(json.dumps(inputs))[:16]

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
            old = self.output.report(split, self.name)
            if split == self.split or (old and old["folder"] == self.place):
                self.output.withdraw(split, self.name)
        # Out of the work folder's reach first: a tile that is half moved must not look finished to the next run.
        moving = work.with_name(f"{work.name}.moving")
        shutil.rmtree(moving, ignore_errors=True)
        work.rename(moving)
        batches = {f"{self.split}/{path.name}": moving / path.relative_to(work) for path in files}
        stem = f"reports/{self.split}/{self.name}"
        self.output.add(batches | {f"{stem}.png": moving / "alignment.png", f"{stem}.json": moving / "report.json"})
        shutil.rmtree(moving)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("stepkeel fusion prepare", __doc__)
    parser.add_argument("--input_dir", required=True, help="a scene, or a folder of scenes")
    parser.add_argument(
        "--output_dir", required=True, type=Path, help="gets the batch files; train with it as task.root"
    )
    parser.add_argument("--config", default="fusion/scenes", help="a fusion preset or file (default: %(default)s)")
    parser.add_argument("--split", default="train", choices=SPLITS, help="for scenes that have none of their own")
    parser.add_argument(
        "--overwrite", action="store_true", help="redo every scene, and replace files that were changed"
    )
    parser.add_argument("overrides", nargs="*", metavar="task.prepare.key=value")
    args = parser.parse(arguments)
    settings = load_config(args.config, args.overrides).task
    if not isinstance(settings, FusionSettings):
        raise UserError(f"--config {args.config} is not a fusion config. Use fusion/scenes, or one based on it.")
    root = require_folder(args.input_dir, "--input_dir", "scenes")
    reports = prepare_scenes(
        root, args.output_dir, settings.prepare, settings.class_names, args.split, overwrite=args.overwrite
    )
    print(
        f"{sum(len(report['files']) for report in reports)} batch files of {len(reports)} scene(s) are in "
        f"{args.output_dir}. Check the alignment pictures in {args.output_dir / 'reports'}."
    )
