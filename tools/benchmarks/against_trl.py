"""What the benchmarks of post-training share: their options, and the runs of hp and TRL in turns."""

import argparse
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from hp_mesh import choose_device
from jobs import Check, Run, in_turns, precision, run_peer, show_medians
from workloads import MODEL


def parse_options(description: str, data: str, settings: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs="*", choices=list(settings), default=list(settings))
    return parser.parse_args()


def compare(
    options: argparse.Namespace, ours: Callable[[], Run], peer: str, data: Path, check: Check
) -> None:
    """Each round runs hp, and then TRL's script `peer` in each setting."""
    print(f"{choose_device().name}, {precision()}", flush=True)
    theirs = partial(run_peer, peer, options.model, data)
    peers = {f"TRL {setting}": partial(theirs, setting, precision()) for setting in options.peers}
    show_medians(in_turns({"hp": ours} | peers, options.rounds, check))
