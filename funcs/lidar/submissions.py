"""Archives for the SemanticKITTI and nuScenes evaluation servers."""

import json
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.lidar import semantickitti
from data.lidar.scan import Case
from engines import EvalFunc, Metrics, Totals
from engines.files import staged
from funcs.lidar.inference import encode_labels
from funcs.lidar.prediction import Labeller, predict
from funcs.lidar.settings import LidarSettings


class Submission(EvalFunc[Labeller]):
    """Each rank writes its scans' labels into one folder, which the main process then zips."""

    @property
    def folder(self) -> Path:
        return self.output_dir / "submission"

    def score(self, model: Any, batch: Sequence[Case], indices: Sequence[int]) -> Totals:
        settings, points = self.task.settings, 0
        for case in batch:
            labels = predict(model, settings, self.task.label_map.names, case.pieces[0], settings.inference.tta)
            path = self.folder / _member(settings, case.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            encode_labels(labels, settings.dataset, self.task.label_map).tofile(path)
            points += len(labels)
        return {"points": points}

    def summarise(self, totals: Totals, num_samples: int) -> Metrics:
        notes, target = _finish(self.task.settings, self.folder), self.output_dir / "submission.zip"
        with staged(target) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            # Folders get entries too: SemanticKITTI's validator looks for them.
            for path in sorted(self.folder.rglob("*")):
                archive.write(path, path.relative_to(self.folder))
        shutil.rmtree(self.folder)
        return {"archive": "submission.zip", "points": int(totals["points"]), **notes}


def _nuscenes_split(settings: LidarSettings) -> str:
    return "mini_val" if settings.submit == "val" and "mini" in settings.nuscenes_version else str(settings.submit)


def _member(settings: LidarSettings, scan_name: str) -> str:
    if settings.dataset == "nuscenes":
        return f"lidarseg/{_nuscenes_split(settings)}/{Path(scan_name).name}_lidarseg.bin"
    sequence, frame = scan_name.split("/")
    return f"sequences/{sequence}/predictions/{frame}.label"


def _finish(settings: LidarSettings, folder: Path) -> dict[str, Any]:
    """Add the format's other files, and return notes for `metrics.json`."""
    if settings.dataset != "nuscenes":
        wanted = (f"{number:02d}" for number in semantickitti.SEQUENCES[settings.submit or "test"])
        return {"missing_sequences": [name for name in wanted if not (folder / "sequences" / name).is_dir()]}
    meta = {f"use_{source}": source == "lidar" for source in ("camera", "lidar", "radar", "map", "external")}
    (folder / _nuscenes_split(settings)).mkdir()
    (folder / _nuscenes_split(settings) / "submission.json").write_text(json.dumps({"meta": meta}))
    return {}
