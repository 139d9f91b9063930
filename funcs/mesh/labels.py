"""Turn inference results into a set that SAT-HMR can train on. These are model labels: look at the overlays first.

To leave a photo out, delete its .people.npz. Unsure people are left out, and their photos marked as partly labelled.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data.file_lists import LeftOut, require_folder
from data.formats.text import read_text
from engines import Parser, UserError
from engines.files import replacing

NOTE = "model-labelled"
_PARAMETERS = {"pose": "poses", "shape": "shapes", "translation": "translations"}


def _lines(results: Path) -> list[dict[str, Any]]:
    path = results / "predictions.jsonl"
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give the output folder of a finished `stepkeel --mode infer`.")
    try:
        return [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is damaged ({error.msg}). Run the inference again.") from error


def _record(saved: Any) -> dict[str, Any]:
    sure = ~saved["unsure"] if "unsure" in saved else np.ones(len(saved["poses"]), bool)
    columns = {key: saved[name][sure].astype(float).round(5).tolist() for key, name in _PARAMETERS.items()}
    people = [{key: column[index] for key, column in columns.items()} for index in range(sure.sum())]
    all_labelled = bool(sure.all()) and not len(saved.get("bodiless_boxes", ()))
    return {"intrinsics": saved["intrinsics"].tolist(), "people": people, "all_labelled": all_labelled}


def export_labels(
    photos: Path, results: Path, target: Path, overwrite: bool = False
) -> tuple[list[dict[str, Any]], LeftOut]:
    """Write `target`, whose image paths are relative to its own folder."""
    records, left_out = [], LeftOut(photos)
    for line in _lines(results):
        name, people = line["input"], line.get("outputs", {}).get("people")
        if "frames" in line:
            left_out.add("video(s)", name)
        elif not people or not (results / people).is_file():
            left_out.add("input(s) with no result", name)
        elif not (photos / name).is_file():
            raise UserError(f"{photos / name} does not exist. Give the folder that was the inference's --input_dir.")
        else:
            with np.load(results / people) as saved:
                record = _record(saved)
                left_out.add("unsure person(s)", name, len(saved["poses"]) - len(record["people"]))
            image = Path(os.path.relpath(photos.resolve() / name, target.parent.resolve())).as_posix()
            if record["people"] or record["all_labelled"]:
                records.append({"image": image, **record, "notes": NOTE})
    if not records:
        raise UserError(f"{results} has no photo to make labels from. Left out: {left_out}.")
    with replacing(target, overwrite) as path:
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records), "utf-8")
    return records, left_out


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser("stepkeel mesh labels", __doc__)
    parser.add_argument("photos", help="the inference's --input_dir")
    parser.add_argument("results", help="its output folder, with predictions.jsonl")
    parser.add_argument("set", type=Path, help="the .jsonl file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace that file even if it has been changed")
    options = parser.parse(arguments)
    target = options.set.expanduser()
    if target.suffix != ".jsonl":
        raise UserError(f"{target} must end in .jsonl, as in sets/train.jsonl.")
    photos = require_folder(options.photos, "photos", "the photos")
    records, left_out = export_labels(photos, Path(options.results).expanduser(), target, options.overwrite)
    people = sum(len(record["people"]) for record in records)
    print(f"Wrote {target}: {people} {NOTE} people in {len(records)} photos. Left out: {left_out}.")
    print(
        f"Next: stepkeel --mode train --config mesh/own_photos task.root={target.parent} "
        f"'task.train_sets=[{target.stem}]'"
    )
