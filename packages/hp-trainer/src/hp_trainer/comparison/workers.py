"""Trains a sweep's runs: in this process, or side by side in processes that each have their own devices."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

import torch

from hp_base import PRIVATE, InputError, TrainingError, labelled
from hp_mesh import choose_device
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.plan.layouts import fewest_ranks
from hp_trainer.runtime.launcher import usable_cores
from hp_trainer.runtime.signals import LAUNCHER, handling

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "npu": "ASCEND_RT_VISIBLE_DEVICES"}


class Job(NamedTuple):
    words: Sequence[str]  # the arguments of `train`
    log: Path
    on_start: Callable[[], object]

    def open_log(self) -> TextIO:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch(PRIVATE)  # It quotes the data.
        return self.log.open("a", encoding="utf-8", buffering=1)


@dataclass(frozen=True)
class Workers:
    """`environments` has one entry for each run that trains at a time, or none if this process does."""

    app: App
    train: Callable[[Sequence[str]], int]  # It runs `train` here, and returns the exit status.
    environments: Sequence[dict[str, str]]
    ranks: int

    @classmethod
    def of(
        cls, app: App, train: Callable[[Sequence[str]], int], config: Config, devices: int | None
    ) -> "Workers":
        """Without `devices`, all accelerators are used, and a CPU trains one run at a time."""
        kind, ranks = choose_device(config.training.device).torch.type, fewest_ranks(config)
        present = torch.get_device_module(kind).device_count() if kind in _VISIBLE else None
        devices = devices or present or ranks
        if not ranks <= devices <= (present or devices):
            raise InputError(
                f"a run takes {ranks} of {devices} devices, and this machine has {present or 'a CPU'}.\n"
                "Correct --nproc, or the layout."
            )
        if devices == 1:
            return cls(app, train, [], 1)
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(usable_cores() // devices, 1))
        environments = [{"OMP_NUM_THREADS": threads} for _ in range(devices // ranks)]
        if variable := _VISIBLE.get(kind):
            names = (
                os.environ[variable].split(",") if variable in os.environ else list(map(str, range(devices)))
            )
            for at, environment in enumerate(environments):
                environment[variable] = ",".join(names[at * ranks : (at + 1) * ranks])
        return cls(app, train, environments, ranks)

    def run(self, jobs: Sequence[Job], is_fatal: Callable[[Job, int], bool]) -> tuple[Job, int] | None:
        """Return the first job whose exit status `is_fatal`, with that status. No job starts after it."""
        if self.environments:
            return self._side_by_side(jobs, is_fatal)
        for job in jobs:
            job.on_start()
            if is_fatal(job, status := self._here(job)):
                return job, status
        return None

    def _here(self, job: Job) -> int:
        with job.open_log() as log, redirect_stdout(log), redirect_stderr(log):
            try:
                return self.train(job.words)
            except (InputError, TrainingError) as error:
                print(labelled("error", str(error)), file=log)
                return 2 if isinstance(error, InputError) else 1

    def _side_by_side(
        self, jobs: Sequence[Job], is_fatal: Callable[[Job, int], bool]
    ) -> tuple[Job, int] | None:
        waiting, running = list(jobs), dict[int, tuple[Job, subprocess.Popen[bytes]]]()
        fatal, signals = list[tuple[Job, int]](), list[int]()

        def pass_on(number: int) -> None:
            signals.append(number)
            for _, process in running.values():
                process.send_signal(number)

        with handling(pass_on):
            while running or (waiting and not (fatal or signals)):
                for slot in range(len(self.environments)):
                    if slot not in running and waiting and not (fatal or signals):
                        running[slot] = (job := waiting.pop(0)), self._start(job, slot)
                    elif slot in running and (status := running[slot][1].poll()) is not None:
                        job, status = running.pop(slot)[0], 128 - status if status < 0 else status
                        fatal += [(job, status)] if is_fatal(job, status) else []
                time.sleep(0.05)
        return fatal[0] if fatal else (jobs[-1], 128 + signals[0]) if signals else None

    def _start(self, job: Job, slot: int) -> subprocess.Popen[bytes]:
        job.on_start()
        command = [sys.executable, "-m", self.app.module, "train", f"--nproc={self.ranks}", *job.words]
        environment = os.environ | self.environments[slot] | {LAUNCHER: str(os.getpid())}
        with job.open_log() as log:
            # In a session of its own, it gets the terminal's Ctrl-C once, through `pass_on`.
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
