"""`stepkeel report`: build the HTML report of one run, or of several side by side."""

from collections.abc import Sequence
from pathlib import Path

from engines.main import Parser
from engines.report.page import write_report


def main(arguments: Sequence[str]) -> int:
    parser = Parser("stepkeel report", "Build a self-contained HTML report.")
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: report.html, in the run folder if just one"
    )
    options = parser.parse(arguments)
    path = options.output or (options.run_dirs[0] if len(options.run_dirs) == 1 else Path()) / "report.html"
    write_report(options.run_dirs, path)
    print(f"Wrote {path}")
    return 0
