"""What the benchmarks of post-training share: their options, and the runs of hp and TRL in turns."""

import argparse
import json
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from hp_mesh import choose_device
from jobs import Run, python, show, show_medians
from workloads import MODEL


def parse_options(description: str, data: str, settings: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help=data)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs="*", choices=list(settings), default=list(settings))
    return parser.parse_args()


def in_turns(
    options: argparse.Namespace,
    ours: Callable[[], Run],
    script: str,
    data: Path,
    check: Callable[[Run, Run, str], None],
) -> None:
    """Each round runs hp, and then TRL's `script` in each setting. `check` exits if the two differ."""
    device, runs = choose_device(), dict[str, list[Run]]()
    precision = "bf16" if device.fast_bf16 else "fp32"
    print(f"{device.name}, {precision}", flush=True)
    for _ in range(options.rounds):
        runs.setdefault("hp", []).append(show("hp", ours()))
        for setting in options.peers:
            with tempfile.TemporaryDirectory() as out:
                python(script, options.model, data, setting, precision, out)
                peer = show(name := f"TRL {setting}", Run(**json.loads(Path(out, "run.json").read_text())))
            check(runs["hp"][-1], peer, name)
            runs.setdefault(name, []).append(peer)
    show_medians(runs)
