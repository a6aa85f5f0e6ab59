"""What watching and saving cost a run, and whether its memory stays flat.

uv run python tools/benchmarks/upkeep.py ALPACA.json

The costs are far below the noise between two runs, so they are timed where they arise, inside one.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

import hp_trainer
from hp_monitor import StateMonitor
from hp_testkit.oracle import make_chats, read_metrics, write_chats
from hp_testkit.tiny import save_tiny
from hp_trainer.run.callbacks.guard import Guard
from hp_trainer.run.callbacks.meter import StepMeter
from hp_trainer.run.callbacks.monitor import LocalMonitor
from hp_trainer.run.callbacks.saver import Saver
from hp_trainer.run.callbacks.sinks import Sinks
from hp_trainer.trainer.tally import Tally
from workloads import MODEL

WATCHING = {
    LocalMonitor: "on_batch on_gradient",
    StepMeter: "on_gradient on_step_end",
    Tally: "of_this_rank",
    Guard: "on_gradient",
    Sinks: "on_step_end",
    StateMonitor: "add",
}
RESIDENT: list[int] = []


def timed_run(
    methods: dict[type, str], out: Path, model: object, data: Path, **sections: Any
) -> dict[str, list[float]]:
    """The seconds of each call of these methods."""
    job = {"model": {"name_or_path": model}, "data": {"source": data, "shuffle": False, "eval_fraction": 0}}
    seconds = defaultdict(list)

    def timed(method: Any) -> Any:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            began, result = time.perf_counter(), method(*args, **kwargs)
            seconds[method.__qualname__].append(time.perf_counter() - began)
            return result

        return call

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(stack.enter_context(tempfile.TemporaryFile("w"))))
        for kind, names in methods.items():
            for name in names.split():
                stack.enter_context(patch.object(kind, name, timed(getattr(kind, name))))
        hp_trainer.train({"output_dir": out, **job, **sections})
    return seconds


def note_memory(_: object) -> None:
    RESIDENT.append(psutil.Process().memory_info().rss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON array of Alpaca records")
    with tempfile.TemporaryDirectory() as name:
        scratch, data = Path(name), parser.parse_args().data
        model, chats = save_tiny(scratch / "tiny"), write_chats(scratch / "chats.jsonl", make_chats(500))
        training = {"train_iters": 2000, "global_batch_size": 2, "callbacks": ["__main__:note_memory"]}
        timed_run({}, scratch / "long", model, chats, training=training, checkpoint={"every_steps": 50})
        print(
            "resident MB at steps 200, 1000 and 2000:",
            *(f"{RESIDENT[int(at * len(RESIDENT))] / 2**20:.1f}" for at in (0.1, 0.5, 0.999)),
            flush=True,
        )

        full = {"monitor_on": True, "check_for_nan_in_loss_and_grad": True}
        for label, monitor, background in (
            ("the default meter", {}, False),
            ("the full monitor", full, True),
        ):
            out = scratch / label
            saving = {"every_steps": 1, "keep": 1, "async_save": background, "export": False}
            seconds = timed_run(
                WATCHING | {Saver: "_save_if_due"},
                out,
                MODEL,
                data,
                monitor=monitor,
                checkpoint=saving,
                training={"train_iters": 4},
            )
            stall = statistics.median(seconds.pop("Saver._save_if_due")[1:-1])
            share = sum(map(sum, seconds.values())) / sum(
                line["performance/step_time"] for line in read_metrics(out)
            )
            print(
                f"{label} takes {share:.2%} of a step; a {'background' if background else 'blocking'} save "
                f"stalls training for {stall:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
