"""Times hp's features beside their fastest peers. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/scoreboard.py DATA FOLDER [--rows NAME ...] [--rounds N]
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import rows_commands
import rows_post_training
import rows_sft
from contests import Bench, Contest, Row
from hp_mesh import choose_device
from jobs import JobFailed, Run, fetched, in_turns, precision
from workloads import MODEL

ROWS = rows_sft.ROWS | rows_post_training.ROWS | rows_commands.ROWS
_LARGE = 10
_COLUMNS = (
    "row",
    "hp",
    "GB",
    "of the matmul rate",
    "the fastest peer",
    "its GB",
    "hp is",
    "10 times the input",
)


def _if_it_runs(name: str, peer: Callable[[], Run]) -> Run | None:
    try:
        return peer()
    except JobFailed as failure:
        lines = str(failure).splitlines()
        cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
        print(f"{name} does not run here: {cause:.200}", flush=True)
        return None


def _measure(row: Row, bench: Bench, options: argparse.Namespace) -> dict[str, Any]:
    def contest(scale: int) -> Contest:
        return row(replace(bench, scratch=Path(tempfile.mkdtemp(dir=bench.scratch)), scale=scale))

    small = contest(1)
    chosen = (name for name in small.peers if options.peers is None or name in options.peers)
    peers = {name: partial(_if_it_runs, name, small.peers[name]) for name in chosen}
    runs = in_turns({"hp": small.ours, **peers}, options.rounds, small.check)
    large = in_turns({"hp": contest(_LARGE).ours}, 1)["hp"][0] if options.large else None
    sides = {name: list(map(asdict, some)) for name, some in runs.items()}
    return {"in_seconds": small.in_seconds, "sides": sides, "large": large and asdict(large)}


def _cells(found: dict[str, Any]) -> list[str]:
    sides = {name: [Run(**run) for run in some] for name, some in found["sides"].items()}
    rates = {name: median(run.rate for run in some) for name, some in sides.items()}

    def figures(name: str) -> list[str]:
        seconds = median(fmean(run.seconds[1:]) for run in sides[name])
        peak = median(run.peak_gb for run in sides[name])
        return [f"{seconds:.1f} s" if found["in_seconds"] else f"{rates[name]:,.1f} tokens/s", f"{peak:.2f}"]

    shares, against = [run.mfu for run in sides["hp"] if run.mfu], ["", "", ""]
    if peer := max(rates.keys() - {"hp"}, key=rates.__getitem__, default=None):
        speed, memory = figures(peer)
        against = [f"{peer}: {speed}", memory, f"{rates['hp'] / rates[peer]:.2f} times as fast"]
    growth = (
        f"{_LARGE * rates['hp'] / Run(**found['large']).rate:.1f} times the time" if found["large"] else ""
    )
    return [*figures("hp"), f"{median(shares):.0%}" if shares else "", *against, growth]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public files that the README names")
    parser.add_argument("folder", type=Path, help="for the results, and the models that rows make")
    parser.add_argument("--rows", nargs="*", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="only these of each row's peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="picks the records")
    parser.add_argument("--small", dest="large", action="store_false", help="leave out the large input")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--unsloth", metavar="PYTHON", help="the Python of an environment that has Unsloth")
    options = parser.parse_args()
    (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
    print(f"{choose_device().name}, {precision()}", flush=True)
    for name in options.rows:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            model = fetched(options.model)
            bench = Bench(options.data, model, Path(scratch), folder, options.seed, 1, options.unsloth)
            try:
                (folder / f"{name}.json").write_text(json.dumps(_measure(ROWS[name], bench, options)))
            except SystemExit as failure:  # The other rows take too long to be lost with it.
                (folder / f"{name}.json").unlink(missing_ok=True)
                print(failure, flush=True)
    files = {name: file for name in ROWS if (file := folder / f"{name}.json").exists()}
    lines = ([name, *_cells(json.loads(file.read_text()))] for name, file in files.items())
    print(
        "", *(f"| {' | '.join(cells)} |" for cells in (_COLUMNS, ["---"] * len(_COLUMNS), *lines)), sep="\n"
    )
    if missing := [name for name in options.rows if name not in files]:
        raise SystemExit(f"no result for {', '.join(missing)}")


if __name__ == "__main__":
    main()
