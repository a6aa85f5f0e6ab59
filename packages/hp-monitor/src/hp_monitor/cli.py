"""The `hp-monitor report` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from hp_monitor.report import write_report
from hp_monitor.sinks import one_line


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hp-monitor", description="One HTML page about a run, or about several."
    )
    parser.add_argument("command", choices=["report"])
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--to", type=Path, metavar="FILE", help="[report.html in the first folder]")
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    options = parser.parse_intermixed_args(argv)
    to = options.to or options.folders[0] / "report.html"
    try:
        runs = write_report(options.folders, to)
    except (OSError, ValueError, KeyError, TypeError) as error:
        taken = isinstance(error, FileExistsError)
        fix = "Name another file with --to" if taken else "Give a run's folder, with its metrics.jsonl"
        print(f"error: no report can be made ({one_line(error)}).\n       {fix}.", file=sys.stderr)
        return 2
    summary = json.dumps({"report": str(to), "runs": runs})
    print(summary if options.json else f"The report is in {one_line(to)}.")
    return 0
