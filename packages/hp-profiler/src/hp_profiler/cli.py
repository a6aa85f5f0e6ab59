"""The `hp-profiler summary` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from hp_profiler.summary import summarize

_NAMES = {"data": "waiting for data", "communication": "exposed communication", "overhead": "Python, or idle"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hp-profiler", description="Where a profiled step's time goes.")
    parser.add_argument("command", choices=["summary"])
    parser.add_argument("folder", metavar="DIR", help="a run's folder, or a profile's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args(argv)
    try:
        found = summarize(options.folder)
    except (OSError, ValueError, KeyError, ZeroDivisionError) as error:
        print(
            f"error: no summary can be made ({error}).\n       Train with profiler.enable=true first.",
            file=sys.stderr,
        )
        return 2
    if options.json:
        print(json.dumps(found))
        return 0
    print(
        f"A step takes {found['step_seconds']:.3f} s, over {found['steps']} step(s) on {len(found['ranks'])} "
        "rank(s)."
    )
    kinds = sorted(found["seconds"].items(), key=lambda item: -item[1])
    rows = [(_NAMES.get(kind, kind.replace("_", " ")), seconds) for kind, seconds in kinds if seconds]
    for heading, listed in (
        ("by kind", rows),
        ("top operators", [(o["name"], o["seconds"]) for o in found["top_operators"]]),
    ):
        print(f"\n{heading}")
        for name, seconds in listed:
            print(f"  {seconds / found['step_seconds']:6.1%} {seconds:9.4f} s  {name[:80]}")
    print("\nidle")
    for rank, causes in found["idle"].items():
        step, longest = sum(found["ranks"][rank].values()), sorted(causes, key=causes.get, reverse=True)[:3]
        why = ", ".join(f"{causes[cause] / step:.1%} for {cause}" for cause in longest)
        print(f"  {sum(causes.values()) / step:6.1%} of rank {rank}, which waits {why}")
    print(f"\n{found['advice']}")
    return 0
