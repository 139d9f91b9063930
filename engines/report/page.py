"""The report's sections. Every name, caption and message is escaped where it enters the page."""

import base64
import io
import json
import os
import time
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image

from engines.config import CheckpointConfig
from engines.configuration.values import flatten
from engines.report.charts import colour, line_chart
from engines.report.runs import Run
from engines.report.tables import MOST_CLASSES, MOST_ROWS, as_table, format_cell
from engines.saving.scoreboard import full_name, scalars

_ACTIVITIES = ("data", "compute", "saving", "evaluation")
_DATA_BOUND = 0.1  # share of a step spent waiting for data, above which a hint is shown
_MOST_PICTURES, _PICTURE_SIDE = 8, 1000
_MOST_OPEN_RATES = 6  # more parameter groups than this are folded away


def report_of(run_dirs: Sequence[Path]) -> str:
    folders = [folder.resolve() for folder in run_dirs]
    labels = [folder.name for folder in folders]
    if len(set(labels)) < len(set(folders)):
        labels = [folder.relative_to(os.path.commonpath(folders)).as_posix() for folder in folders]
    runs = [Run.read(folder, label) for folder, label in zip(run_dirs, labels, strict=True)]
    legend = " ".join(
        f'<span style="color:{colour(n)}">&#9632; {escape(run.label)}</span>' for n, run in enumerate(runs)
    )
    sections = {
        "Metrics": _metrics(runs),
        "Data": "".join(map(_data, runs)),
        "Curves": _curves(runs),
        "Where the time went": _time(runs),
        "Interruptions and skips": _events(runs),
        "Last evaluation": "".join(map(_evaluation, runs)),
        "Config differences" if len(runs) > 1 else "Config": _config(runs),
    }
    if not sections["Data"]:  # the task has no describe_data
        del sections["Data"]
    body = "".join(f"<h2>{title}</h2>{content or '<p>None.</p>'}" for title, content in sections.items())
    style = Path(__file__).with_name("style.css").read_text()
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
        f"<title>{escape(', '.join(labels))}</title><style>{style}</style>"
        f"<h1>Stepkeel report</h1><p>{legend}</p>{body}</html>\n"
    )


def _table(columns: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    def row_of(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(format_cell(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = [row_of("td", row) for row in rows]
    more = f"<p>And {len(lines) - MOST_ROWS} more rows.</p>" if len(lines) > MOST_ROWS else ""
    return (
        f'<div class="scroll"><table>{row_of("th", columns)}{"".join(lines[:MOST_ROWS])}</table></div>{more}'
        if lines
        else ""
    )


def _side_by_side(corner: str, runs: Sequence[Run], columns: Sequence[dict[str, Any]]) -> str:
    keys = dict.fromkeys(key for column in columns for key in column)
    return _table([corner, *(run.label for run in runs)], ([key, *(c.get(key) for c in columns)] for key in keys))


def _metrics(runs: Sequence[Run]) -> str:
    columns = []
    for run in runs:
        states = [event["event"] for event in run.events if not event["event"].startswith("skipped")]
        column = {"state": states[-1] if states else None, "steps": run.lines[-1]["step"] if run.lines else 0}
        settings = run.config.get("checkpoint", {})
        metric = full_name(
            settings.get("best_metric"),
            (key for line in run.lines for key in line if key.partition("/")[0] in run.results),
        )
        if scores := run.curve(metric):
            mode = CheckpointConfig(best_metric=metric, best_mode=settings.get("best_mode")).mode
            step, best = (max if mode == "max" else min)(scores, key=lambda point: point[1])
            column[f"best {metric}"] = f"{format_cell(best)} at step {step}"
        columns.append(column | scalars(run.results))
    return _side_by_side("", runs, columns)


def _data(run: Run) -> str:
    """What the last launch understood of it, and left out."""
    text = next((event["data"] for event in reversed(run.events) if "data" in event), None)
    return f"<h3>{escape(run.label)}</h3><pre>{escape(text)}</pre>" if text else ""


def _curves(runs: Sequence[Run]) -> str:
    def cards(keys: Iterable[str]) -> str:
        charts = "".join(line_chart(key, [run.curve(key) for run in runs]) for key in keys)
        return charts and f'<div class="cards">{charts}</div>'

    lines = (line for run in runs for line in run.lines)
    keys = dict.fromkeys(key for line in lines for key, value in line.items() if isinstance(value, int | float))
    shown = [key for key in keys if key not in ("step", "epoch") and not key.startswith("seconds/")]
    rates = [key for key in shown if key.startswith("lr/")]
    if len(rates) <= _MOST_OPEN_RATES:
        return cards(shown)
    folded = f"<details><summary>The rates of {len(rates)} parameter groups</summary>{cards(rates)}</details>"
    return cards(key for key in shown if key not in rates) + folded


def _time(runs: Sequence[Run]) -> str:
    columns, hints = [], ""
    for run in runs:
        seconds = {activity: run.seconds(activity) for activity in _ACTIVITIES}
        columns.append(
            {name: f"{spent:.1f} s ({spent / (sum(seconds.values()) or 1):.0%})" for name, spent in seconds.items()}
        )
        waiting = seconds["data"] / (seconds["data"] + seconds["compute"] or 1)
        if waiting > _DATA_BOUND:
            workers = run.config.get("train", {}).get("num_workers")
            now = "unset" if workers is None else escape(str(workers))
            hints += (
                f'<p class="hint">{escape(run.label)} spent {waiting:.0%} of each step waiting for data. Raise '
                f"train.num_workers (now {now}), or store the data where it is quicker to read.</p>"
            )
    return _side_by_side("", runs, columns) + hints


def _events(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        for event in run.events:
            if event["event"] != "finished" and (event["event"] != "running" or event is not run.events[0]):
                when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(event["time"])) if event["time"] else None
                details = [
                    event.get("objective"),
                    event.get("sample"),
                    event.get("cause"),
                    ", ".join(event.get("samples", [])),
                ]
                what = "resumed" if event["event"] == "running" else event["event"].replace("_", " ")
                rows.append([run.label, event["step"], what, when, "; ".join(filter(None, details))])
    return _table(["run", "step", "event", "time", "details"], rows)


def _evaluation(run: Run) -> str:
    parts = []
    for name, metrics in run.results.items():
        assert run.evaluation is not None
        parts.append(f"<h3>{escape(f'{run.label}: {name}, {run.evaluation.name}')}</h3><div class='cards'>")
        for key, value in metrics.items():
            if table := as_table(value):
                content = _confusion(value) if "matrix" in value else _table(table.columns, table.rows)
                parts.append(f"<figure><figcaption>{escape(key)}</figcaption>{content}</figure>")
        parts += [*map(_picture, sorted((run.evaluation / name / "pictures").glob("*.png"))[:_MOST_PICTURES]), "</div>"]
    return "".join(parts)


def _confusion(value: dict[str, Any]) -> str:
    """Each cell is shaded by its share of the true class."""
    names = [escape(str(name)) for name in value["classes"]]
    if len(names) > MOST_CLASSES:
        return f"<p>Over {MOST_CLASSES} classes: see metrics.json.</p>"
    rows = ["<tr><th>truth \\ predicted</th>" + "".join(f"<th><span>{name}</span></th>" for name in names) + "</tr>"]
    for name, counts in zip(names, value["matrix"], strict=False):
        total = sum(counts) or 1
        cells = "".join(f'<td style="background:rgb(86 180 233/{n / total:.2f})">{n or ""}</td>' for n in counts)
        rows.append(f"<tr><td>{name}</td>{cells}</tr>")
    return f'<div class="scroll"><table class="confusion">{"".join(rows)}</table></div>'


def _picture(path: Path) -> str:
    encoded = io.BytesIO()
    with Image.open(path) as picture:
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        picture.convert("RGB").save(encoded, "JPEG", quality=90)
    source, caption = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}", escape(path.stem)
    return f'<figure><figcaption>{caption}</figcaption><img src="{source}" alt="{caption}"></figure>'


def _config(runs: Sequence[Run]) -> str:
    configs = [
        {
            key: json.dumps(value, ensure_ascii=False)
            for key, value in flatten(run.config).items()
            if not key.startswith("record.")
        }
        for run in runs
    ]
    if len(runs) == 1:
        return f"<details><summary>All keys</summary>{_side_by_side('key', runs, configs)}</details>"
    differing = {key for config in configs for key in config if len({c.get(key) for c in configs}) > 1}
    return _side_by_side("key", runs, [{key: config.get(key) for key in sorted(differing)} for config in configs])
