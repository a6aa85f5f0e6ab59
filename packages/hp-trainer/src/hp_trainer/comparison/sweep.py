"""`sweep`: trains several settings a little, stops the worse ones, and finishes the best.

Each decision is read from the runs' own folders, so a sweep that was killed comes to the same ones again.
"""

import json
import math
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from hp_base import InputError, TrainingError, counted, say
from hp_base.yaml_text import as_one_line
from hp_eval import read_lines
from hp_models import OutputFolder
from hp_monitor import read_metrics
from hp_trainer.app import App
from hp_trainer.checkpoint.identity import OF_THE_UPDATES
from hp_trainer.comparison.plan import Plan, Tried
from hp_trainer.comparison.rungs import Rung, rungs_for
from hp_trainer.comparison.standings import Entry, Lead, Standings
from hp_trainer.comparison.workers import Job, Workers
from hp_trainer.config.schema import Config
from hp_trainer.data.trained import remember_export
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.lock import Lock
from hp_trainer.folder.ownership import ABNORMAL_RECORD


class Paused(Exception):
    """A signal or the clock has ended a run. Its argument is the exit status."""


def sweep(
    app: App, config: Config, words: Sequence[str], tried: Tried, workers: Workers
) -> tuple[Standings, Path]:
    """Return the standings, and where the winner's model is. `words` are `train`'s arguments for `config`."""
    out = Path(str(config.output_dir)).expanduser()
    with closing(Lock(out)) as lock:
        lock.take(create=False)
        plan = Plan.open(app, config, tried, out)
        try:
            lock.take(create=True)
            plan.save(out)
        except OSError as error:
            raise InputError(f"{out} cannot be written to ({error.strerror}).\nGive another --out.") from None
        standings = _Sweep(plan, out, words, workers).run()
        winner = standings.entries[0].path
        for name in (name for name in ("model", "adapter") if (winner / name).is_dir() and not plan.best):
            with OutputFolder(out / name, out / ".manifests" / f"{name}.json").writing() as draft:
                shutil.copytree(winner / name, draft, dirs_exist_ok=True)
        remember_export(winner, out / "model")
        replace(plan, best=winner.name).save(out)
    return standings, out / "model"


@dataclass
class _Run:
    folder: RunFolder
    settings: dict[str, Any]
    stops: dict[Rung, int]
    has_diverged: bool = False

    def evaluations(self) -> dict[int, dict[str, float]]:
        logged = read_metrics(self.folder.metrics) if self.folder.metrics.is_file() else {}
        found = (
            (step, {key[5:]: value for key, value in metrics.items() if key.startswith("eval/")})
            for step, metrics in logged.items()
        )
        return {step: metrics for step, metrics in found if metrics}

    def was_stopped_by_the_guard(self) -> bool:
        record = self.folder.path / ABNORMAL_RECORD
        return record.is_file() and json.loads(record.read_bytes())[-1]["action"] == "stop"

    def step_at(self, rung: Rung) -> int:
        """Return the step that it is judged by, or 0. One that has ended is judged by its export."""
        step = self.stops[rung]
        if rung.share < 1 and step in self.evaluations():
            return step
        return 0 if self.has_diverged else self.folder.exported_step() or 0


class _Sweep:
    def __init__(self, plan: Plan, out: Path, words: Sequence[str], workers: Workers) -> None:
        self._plan, self._out, self._words, self._workers = plan, out, words, workers
        self._rungs = rungs_for(len(plan.names))
        self._runs = [
            _Run(RunFolder(out / "runs" / name), settings, dict(zip(self._rungs, stops, strict=True)))
            for name, settings, stops in zip(plan.names, plan.settings, plan.stops, strict=True)
        ]

    def run(self) -> Standings:
        say(f"{counted(len(self._runs), 'setting')}; each run's console is in {self._out / 'logs'}")
        ranked, reached = list(self._runs), dict[Path, Rung]()
        for rung in self._rungs:
            alive = ranked[: rung.settings]
            self._train(alive, rung)
            for following in ranked[len(alive) :]:  # If all have diverged, the next takes over.
                if any(self._goodness(run, rung)[0] > -math.inf for run in alive):
                    break
                alive.append(following)
                self._train([following], rung)
            ranked[: len(alive)] = sorted(alive, key=partial(self._goodness, rung=rung), reverse=True)
            reached |= {run.folder.path: rung for run in alive}
        if self._goodness(winner := ranked[0], self._rungs[-1])[0] == -math.inf:
            raise TrainingError(f"no setting gave a model; see {self._out / 'logs'}.\nTry lower rates.")
        entries = [self._entry(run, reached[run.folder.path]) for run in ranked]
        rivals = [run for run, entry in zip(ranked[1:], entries[1:], strict=True) if entry.step][:1]
        leads = [self._lead(winner, run, reached[run.folder.path]) for run in rivals]
        held_out = winner.folder.noted("evaluation")["held_out"]
        heading = "Scores on the held-out records" if held_out else "Recall of the training records"
        return Standings(entries, self._metric[0], heading, leads)

    def _train(self, runs: Sequence[_Run], rung: Rung) -> None:
        def is_there(run: _Run) -> bool:
            return rung.share < 1 and max(run.folder.steps(), default=0) >= run.stops[rung]

        jobs = {self._job(run, rung): run for run in runs if not (run.has_diverged or is_there(run))}

        def is_fatal(job: Job, status: int) -> bool:
            run = jobs[job]
            run.has_diverged = status == 1 and run.was_stopped_by_the_guard()
            return bool(status) and not run.has_diverged

        if fatal := self._workers.run(list(jobs), is_fatal):
            job, status = fatal
            if status not in (1, 2):
                raise Paused(status)
            _, is_named, cause = job.log.read_text("utf-8", "replace").rpartition("\nerror: ")
            cause = cause.replace("\n       ", "\n").strip() if is_named else f"it failed; see {job.log}."
            raise (InputError if status == 2 else TrainingError)(f"{job.log.stem}: {cause}")

    def _job(self, run: _Run, rung: Rung) -> Job:
        *stops, total = run.stops.values()
        keys = self._plan.shared | run.settings | {"output_dir": str(run.folder.path)}
        keys |= {
            "training.eval_at": sorted(set(stops)),
            "training.stop_at_step": run.stops[rung] if rung.share < 1 else None,
        }
        keys |= {} if run is self._runs[0] else {"eval.base_dir": str(self._runs[0].folder.path.absolute())}
        words = (*self._words, *(f"{key}={as_one_line(value)}" for key, value in keys.items()))
        line = f"{run.folder.path.name}: to step {run.stops[rung]:,} of {total:,}"
        return Job(words, self._out / "logs" / f"{run.folder.path.name}.log", partial(say, line))

    @cached_property
    def _metric(self) -> tuple[str, int]:
        """The run's own best metric and its sign, or a score if the settings change what a loss means."""
        first = self._runs[0]
        signs: dict[str, int] = first.folder.noted("signs")  # the best metric first
        name = next(iter(signs))
        if not self._has_one_loss and "loss" in name:
            scores = (one for one in signs if not one.startswith(("loss", "total_loss", "reward_margin")))
            name = next(scores, name)
        elif name not in first.evaluations().get(0, {}):
            name = next(one for one in signs if one in first.evaluations()[0])
        return name, signs[name]

    @property
    def _has_one_loss(self) -> bool:
        return all(key.startswith(OF_THE_UPDATES) for key in self._plan.settings[0])

    def _goodness(self, run: _Run, rung: Rung) -> tuple[float, float]:
        """Early on, scores on a few records are mostly noise, and the loss is not."""
        step, (name, sign) = run.step_at(rung), self._metric
        metrics = run.evaluations().get(step, {}) if step else {}
        loss = -metrics.get("total_loss", metrics.get("loss", 0)) if self._has_one_loss else 0
        score = sign * metrics.get(name, math.nan)
        if not math.isfinite(score + loss):
            return -math.inf, -math.inf
        return (loss, score) if loss and rung.share < 0.5 else (score, loss)

    def _entry(self, run: _Run, rung: Rung) -> Entry:
        step, evaluations = run.step_at(rung), run.evaluations()
        if not step or step not in evaluations:
            return Entry(run.folder.path, run.settings, None, remark="diverged")
        lines, base = (read_lines(run.folder.answers(at)) for at in (step, 0))
        logged = {name: value for name, value in evaluations[step].items() if math.isfinite(value)}
        remark = "" if rung.share == 1 else f"stopped at {rung.share:.0%}"
        return Entry(run.folder.path, run.settings, step, lines, base, logged, remark)

    def _lead(self, winner: _Run, rival: _Run, rung: Rung) -> Lead | None:
        """Compare the two at the last rung that both reached."""
        own, other = (read_lines(run.folder.answers(run.step_at(rung))) for run in (winner, rival))
        signs = dict.fromkeys(own[0]["scores"] if own else (), 1) | winner.folder.noted("signs")
        return Lead.of(own, other, rival.folder.path, signs)
