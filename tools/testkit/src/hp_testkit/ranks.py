"""A function on several real processes over gloo, forked from a server that has done the imports."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The server passes over those that an environment lacks.
_PRELOADED = [
    "pytest",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch._dynamo",
    "peft",
    "hp_graph",
    "hp_data_vlm",
    "hp_parallel",
    "hp_models",
    "hp_trainer.run.train",
    "hp_trainer.verify.layout",
    "hp_testkit.oracle",
    "hp_testkit.tiny",
    "hp_testkit.warm_up",
]
_SECONDS = 240


def run_ranks(
    count: int, function: Callable[..., T], *arguments: Any, fresh: dict[str, str] | None = None
) -> list[T]:
    """Each rank's result of `function(*arguments)`, called in a process group, or the first error.

    `fresh` has variables that libraries read as they are imported. With it, a rank does its own imports.
    """
    context: Any = multiprocessing.get_context("spawn" if fresh else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        work = pickle.dumps((function, arguments))
        ranks = [
            context.Process(target=_rank, args=(rank, count, folder, os.environ | (fresh or {}), work))
            for rank in range(count)
        ]
        try:
            for process in ranks:
                process.start()
            running = {process.sentinel: process for process in ranks}
            while running:
                ended = wait(list(running), _SECONDS)
                assert ended, f"{len(running)} of {count} ranks hang"
                for process in map(running.pop, ended):
                    process.join()
                    if process.exitcode:
                        _raise_first(folder, process.exitcode)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
            # The server keeps the streams that it began with, which pytest no longer reads.
            for kind, stream in {"out": sys.stdout, "err": sys.stderr}.items():
                stream.write("".join(file.read_text() for file in sorted(folder.glob(f"std{kind}*"))))
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(count)]


def _raise_first(folder: Path, status: int) -> None:
    for file in sorted(folder.glob("error*"), key=lambda file: file.stat().st_mtime_ns):
        error, trace = pickle.loads(file.read_bytes())
        raise error from RuntimeError(f"in {file.name}:\n{trace}")
    raise RuntimeError(f"a rank ended with status {status}")


def _rank(rank: int, count: int, folder: Path, environment: dict[str, str], work: bytes) -> None:
    for descriptor, kind in enumerate(("out", "err"), 1):
        os.dup2(os.open(folder / f"std{kind}{rank}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        store = dist.FileStore(str(folder / "store"), count)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=_SECONDS)
        )
        function, arguments = pickle.loads(work)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*arguments)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException as error:
        try:
            told = pickle.dumps((error, traceback.format_exc()))
            pickle.loads(told)
        except Exception:
            told = pickle.dumps((AssertionError(repr(error)), traceback.format_exc()))
        (folder / f"draft{rank}").write_bytes(told)
        (folder / f"draft{rank}").rename(folder / f"error{rank}")
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
