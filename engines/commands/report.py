"""`stepkeel report`: build the HTML report of one run, or of several side by side."""

from collections.abc import Sequence
from pathlib import Path

from engines.main import Parser
from engines.report.page import report_of
from engines.runtime.storage import publish_text, writing
from engines.saving.run_folder import written_in


def main(arguments: Sequence[str]) -> int:
    parser = Parser("stepkeel report", "Build a self-contained HTML report.")
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html, in the run folder if just one"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a file that Stepkeel did not write")
    options = parser.parse(arguments)
    path = options.output or (options.run_dirs[0] if len(options.run_dirs) == 1 else Path()) / "report.html"
    page, written = report_of(options.run_dirs), written_in(path.parent, "results.report", options.overwrite)
    with writing(path):
        written.require_free([path.name], "name another --output, ")
        path.parent.mkdir(parents=True, exist_ok=True)
        publish_text(written, path.name, page)
    print(f"Wrote {path}")
    return 0
