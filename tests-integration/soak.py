"""Kill runs at seeded moments until they end, and compare their files with an undisturbed run's.

    python tests-integration/soak.py FOLDER --kills 1000

Each attempt is a fork of this process, so it costs no imports. A moment is the n-th event of a phase, and
then a number of function calls, which leads anywhere between two system calls.
"""

import argparse
import gc
import itertools
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

import hp_post_train
import hp_text_sft
from hp_testkit import oracle
from hp_testkit.tiny import save_tiny
from hp_trainer.run.loop import Loop
from post_training import make_pairs
from runs import UNCHOSEN, command, lines_of, write_config, write_lines

METHODS = ("sft", "dpo", "grpo", "stream")
# How many of each phase's events a moment may let pass.
PHASES = {"start-up": 12, "step": 5, "save": 36, "export": 60}
MOST_IN_A_RUN = 12
# A kill is counted under the innermost of these functions that it interrupts.
PLACES = {"_save": "save", "_export": "export", "_write_model": "export", "_step": "step", "close": "end"}
CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")
# These hold times, or the run's random id.
UNREPEATABLE = ("metrics.jsonl", "report.html", "run.json", ".metadata", "checksums.json")
MEASURED = ("performance/", "memory/")


class Moment(NamedTuple):
    rank: int
    phase: str
    events: int
    calls: int


def parity(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def configs_of(method, folder):
    """Return a method's app, and its keys for full training and for LoRA."""
    keys = UNCHOSEN | {
        "output_dir": folder / "run",
        "model.name_or_path": save_tiny(folder / "base", "llama", attention_dropout=0.1 * (method == "sft")),
        "training.global_batch_size": 3,
        "training.train_iters": 8,
        "training.precision": "fp32",
        "training.device": "cpu",
        "training.timeout_seconds": 300,
        "optimizer.lr": 0.01,
        "metrics.tensorboard": False,
        "checkpoint.every_steps": 2,
    }
    if method == "stream":
        (shards := folder / "shards").mkdir()
        for number in range(4):
            oracle.write_chats(shards / f"{number}.jsonl", oracle.make_chats(5, number))
        keys |= {"data.source": shards, "data.streaming": True, "data.shuffle_buffer": 4}
    else:
        records = {
            "sft": [{"messages": chat} for chat in oracle.make_chats(12)],
            "dpo": make_pairs(12),
            "grpo": [{"prompt": "abcdefghijkl"[at:]} for at in range(12)],
        }[method]
        keys |= {"data.source": write_lines(folder / "data.jsonl", records)}
        keys |= {"checkpoint.export_every_epochs": 1}
    if method == "grpo":
        keys |= {"grpo.rewards": ["soak:parity"], "grpo.group_size": 2, "generation.max_new_tokens": 4}
    app = hp_text_sft.APP if method in ("sft", "stream") else hp_post_train.APP
    keys |= {"method": method} if app is hp_post_train.APP else {}
    best = {"data.eval_fraction": 0.2, "training.eval_steps": 3, "checkpoint.export": "best"}
    lora = {"lora.rank": 2, "checkpoint.async_save": False, "checkpoint.keep": 1}
    if method == "grpo":
        lora |= {"training.precision": "bf16"}
    return app, [keys | best, keys | lora]


def arm(moment, folder):
    """Have this process SIGKILL itself at the moment, and leave word of where it was."""
    events, calls, stepped = itertools.count(), itertools.count(), threading.Event()

    def count_call(frame, *_):
        if next(calls) == moment.calls:
            names = (one.f_code.co_name for one, _ in traceback.walk_stack(frame))
            outside = "step" if stepped.is_set() else "start-up"
            (folder / "killed").write_text(next((PLACES[name] for name in names if name in PLACES), outside))
            os.kill(os.getpid(), signal.SIGKILL)

    def count_event(phase):
        if phase == moment.phase and next(events) == moment.events:
            sys.setprofile(count_call)

    def on_audit(event, given):
        if event in CHANGES and (event != "open" or given[2] & (os.O_WRONLY | os.O_RDWR)):
            names = (one.f_code.co_name for one, _ in traceback.walk_stack(sys._getframe()))
            writing = next((PLACES[name] for name in names if PLACES.get(name) in ("save", "export")), None)
            count_event(writing or (None if stepped.is_set() else "start-up"))

    def _step(*given):
        stepped.set()
        count_event("step")
        return step(*given)

    step, Loop._step = Loop._step, _step
    sys.addaudithook(on_audit)


def train(app, keys, folder):
    rank = dist.get_rank() if dist.is_initialized() else 0
    return command("train", write_config(folder / f"config{rank}.yaml", keys), app=app)


def be_rank(rank, ranks, app, keys, folder, moment):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    if ranks > 1:
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group("gloo", None, timedelta(seconds=300), ranks, rank, store)
    if moment and moment.rank == rank:
        arm(moment, folder)
    return train(app, keys, folder)


def attempt(ranks, app, keys, folder, moment=None):
    """Run the command, and return where the kill hit it, or None if the run ended first."""
    for name in ("killed", "store"):
        (folder / name).unlink(missing_ok=True)
    sys.stdout.flush()
    living = set()
    for rank in range(ranks):
        if not (pid := os.fork()):
            status = 70
            try:
                status = be_rank(rank, ranks, app, keys, folder, moment)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        living.add(pid)
    status = 0
    while living and not status:
        pid, status = os.wait()
        status = status if pid in living else 0
        living.discard(pid)
    time.sleep(0.05 * len(living))  # A launcher takes a moment to end the others.
    for pid in living:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if not status:
        return None
    assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL, f"an attempt failed: see {folder / 'log'}"
    return (folder / "killed").read_text()


def contents(keys):
    run = keys["output_dir"]
    files = (file for file in run.rglob("*") if file.is_file())
    found = {str(f.relative_to(run)): f.name.endswith(UNREPEATABLE) or f.read_bytes() for f in files}
    for line, row in enumerate(lines_of(run / "metrics.jsonl")):
        found |= {f"{key} in line {line}": row[key] for key in row if not key.startswith(MEASURED)}
    return found


def clear(folder):
    for name in ("run", "cache/tokens", "cache/reference"):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "log").unlink(missing_ok=True)


def soak(method, folder, kills, seed):
    """Return the number of kills in each place, of the runs that were compared, and of those that differ."""
    folder.mkdir(parents=True)
    os.environ["HP_CACHE"] = str(folder / "cache")
    (app, configs), rng, counts, undisturbed = configs_of(method, folder), random.Random(seed), Counter(), {}
    for keys in configs:  # The forks inherit what these import.
        assert train(app, keys, folder) == 0
        clear(folder)
    gc.freeze()
    spoiled = []
    for number in itertools.count():
        if counts.total() >= kills:
            return {"kills": counts.total(), **counts, "runs": number, "spoiled": len(spoiled)}
        ranks, kind = 2 if number % 5 == 2 else 1, number % 2
        if (ranks, kind) not in undisturbed:
            attempt(ranks, app, configs[kind], folder)
            undisturbed[ranks, kind] = contents(configs[kind])
            clear(folder)
        moments = []
        while counts.total() < kills and len(moments) < MOST_IN_A_RUN:
            phase = rng.choice(list(PHASES))
            calls = int(10 ** rng.uniform(0, 4.5 if phase in ("start-up", "step") else 3))
            rank = rng.randrange(ranks) if phase == "step" else 0
            moments.append(Moment(rank, phase, rng.randrange(PHASES[phase]), calls))
            if not (place := attempt(ranks, app, configs[kind], folder, moments[-1])):
                break
            counts[place] += 1
        else:
            attempt(ranks, app, configs[kind], folder)
        found, expected = contents(configs[kind]), undisturbed[ranks, kind]
        # A kill just after the last save may leave one more checkpoint than `checkpoint.keep`.
        names = {name for name in found if not name.startswith("checkpoints/step_")} | expected.keys()
        pairs = {name: (found.get(name), expected.get(name)) for name in sorted(names)}
        if differing := [f"{name}: {a!r:.40} for {b!r:.40}" for name, (a, b) in pairs.items() if a != b]:
            spoiled.append((folder / "run").rename(folder / f"spoiled_{number}"))
            print(f"{spoiled[-1]} has {differing}, on {ranks} rank(s) after {moments}", file=sys.stderr)
        print(f"{method}: {number + 1} runs, {counts.total()} kills", file=sys.stderr)
        clear(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
    status = 0
    tqdm.set_lock(threading.RLock())  # The forks would share its own, which a kill may leave locked.
    for name in options.methods:
        share, seed = options.kills // len(options.methods), f"{name} {options.seed}"
        counted = soak(name, options.folder.absolute() / name, share, seed)
        print(json.dumps({"method": name} | counted), flush=True)
        status |= counted["spoiled"] > 0
    sys.exit(status)
