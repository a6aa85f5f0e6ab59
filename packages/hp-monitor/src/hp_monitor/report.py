"""Writes one self-contained HTML page about the folders of one or more runs."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from html import escape
from itertools import cycle
from operator import and_
from pathlib import Path
from statistics import median
from typing import Any

from hp_base import PUBLIC, write_atomically
from hp_monitor import outcome
from hp_monitor.plots import Line, plot
from hp_monitor.sinks import as_strict_json, eval_loss_of, is_further_score, read_metrics
from hp_monitor.verdict import Verdict, findings, ranking_findings, reward_findings

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#a16207", "#0891b2", "#db2777", "#64748b")
_REWARDS = ("training/reward", "eval/reward")
_QUOTED = ("eval/scores.json", "answers.json", "rollouts.jsonl", "abnormal_training_state.json")
_PLOTS = {
    "Completion length": ("training/completion_length",),
    "Entropy": ("training/entropy",),
    "Reward accuracy": ("training/reward_accuracy",),
    "Ranking accuracy": ("training/ranking_accuracy",),
    "Reward margin": ("training/reward_margin",),
    "Gradient norm": ("training/grad_norm",),
    "Learning rate": ("training/lr",),
    "Tokens a second": ("performance/tokens_per_second",),
    "MFU, as a fraction": ("performance/mfu",),
    "Peak GB (dashed: on the device)": ("memory/host_peak_rss_gb", "memory/device_max_allocated_gb"),
}
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.2em auto; max-width: 76em; padding: 0 1em }
h1 { font-size: 1.5em; margin: 0 0 .4em; overflow-wrap: anywhere }
h2 { font-size: 1.05em; margin: 1em 0 .4em }
.table { overflow-x: auto } table { border-collapse: collapse }
td, th { border-bottom: 1px solid #8884; padding: .3em 1.2em .3em 0; text-align: left }
td { vertical-align: top; white-space: pre-wrap }
main { display: grid; gap: 0 2em; grid-template-columns: repeat(auto-fill, minmax(min(21em, 100%), 1fr)) }
text { fill: currentColor; font-size: 13px } polyline { fill: none; stroke-width: 1.8 }
.grid { stroke: #8884 } .mark { stroke: #dc2626 }
"""


class Run:
    """The metrics, abnormal steps and generated answers in a run's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.steps = read_metrics(folder / "metrics.jsonl")
        self.abnormal = _entries(folder / "abnormal_training_state.json")
        self.answers = _entries(folder / "answers.json")
        self.scores = outcome.read_scores(folder)
        self.notes = _notes(folder / "run.json")

    @cached_property
    def best_and_worst(self) -> list[dict[str, Any]]:
        return outcome.best_and_worst(self.folder)

    def series(self, name: str) -> dict[int, float]:
        """Return one metric's value for each step that has it."""
        return {step: values[name] for step, values in self.steps.items() if name in values}

    @property
    def losses(self) -> tuple[str, str]:
        """The names of the loss in training and in evaluation."""
        return "training/total_loss", eval_loss_of({key for values in self.steps.values() for key in values})

    @property
    def mode(self) -> int:
        """The permissions that a page may have which quotes the run's data."""
        mode: int = self.notes.get("data_mode") or 0o666
        for name in _QUOTED:
            with suppress(OSError):
                mode &= (self.folder / name).stat().st_mode | 0o600
        return mode

    def verdict(self) -> Verdict | None:
        """Judge the step that was scored or exported, which need not be the last."""
        scored, exported = self.scores.get("step"), self.notes.get("exported_step")
        # Scores from before the run was trained on say nothing about its model.
        is_stale = scored and exported and scored < exported
        scores, step = ({}, exported) if is_stale else (self.scores, scored or exported)
        if self.series(_REWARDS[0]) or self.series("training/unscored_completions"):
            found = reward_findings(self.steps, scores, step)
        elif self.notes.get("reward_model"):
            found = ranking_findings(self.steps, step, held_out=bool(self.notes.get("held_out")))
        else:
            found = findings(self.series(self.losses[0]), self.series(self.losses[1]), scores, step)
        return Verdict.of(found, scores) if found else None

    def summary(self) -> dict[str, Any]:
        def values(name: str) -> list[float]:
            return list(self.series(name).values())

        losses, evaluations = map(values, self.losses)
        speeds, mfus = values("performance/tokens_per_second"), values("performance/mfu")
        slowest, lags = values("performance/slowest_rank"), values("performance/slowest_rank_lag")
        lost = Counter[int]()
        for rank, lag in zip(slowest, lags, strict=False):
            lost[int(rank)] += round(lag * 1e6)
        found = {
            "run": str(self.folder),
            "steps": max(self.steps, default=0),
            "first_loss": next(iter(losses), None),
            "last_loss": next(reversed(losses), None),
            "last_eval_loss": next(reversed(evaluations), None),
            "tokens_per_second": median(speeds) if speeds else None,
            "mfu": median(mfus) if mfus else None,
            "host_peak_rss_gb": max(values("memory/host_peak_rss_gb"), default=None),
            "slowest_rank": lost.most_common(1)[0][0] if lost else None,
            "abnormal_steps": sorted({entry["step"] for entry in self.abnormal}),
        }
        return as_strict_json(found)


# Each table has its heading, a run's rows and its columns.
_TABLES: dict[str, tuple[Callable[[Run], list[dict[str, Any]]], tuple[str, ...]]] = {
    "Abnormal steps": (
        lambda run: run.abnormal,
        ("step", "rank", "metric", "value", "parameter", "action", "origins"),
    ),
    "The best and the worst recent completions": (
        lambda run: [one for one in run.best_and_worst if not one["messages"]],
        ("kind", "step", "record", "reward", "finish_reason", "completion"),
    ),
    "Generated answers": (lambda run: run.answers, ("step", "prompt", "reference", "answer")),
}


def read_verdict(folder: Path) -> Verdict | None:
    """Return the verdict with which a run's report opens, or None if no step is logged."""
    return Run(folder).verdict() if (folder / "metrics.jsonl").is_file() else None


def write_report(
    folders: Sequence[Path], to: Path, comparison: outcome.Comparison | None = None
) -> list[dict[str, Any]]:
    """Write the page to `to`, with the runs drawn over each other, and return each run's summary.

    A `comparison` takes the place of the runs' own verdicts and scores.
    It raises FileExistsError if `to` is anything but an earlier report or an empty file.
    """
    if os.path.lexists(to) and not _is_report(to):
        raise FileExistsError(f"{to} exists, and is no report of hp's")
    runs = [Run(Path(folder)) for folder in folders]
    distinct = len({run.folder.name for run in runs}) == len(runs)
    names = [run.folder.name if distinct else str(run.folder) for run in runs]
    summaries = [run.summary() for run in runs]
    looks, title = list(zip(runs, names, cycle(_COLOURS))), escape(", ".join(names))
    marks = [entry["step"] for run in runs for entry in run.abnormal]

    def plotted(heading: str, keys: Sequence[str] = ()) -> str:
        lines = [
            Line(f"{name}: {key}", colour, points, index > 0)
            for run, name, colour in looks
            for index, key in enumerate(keys or run.losses)
            if (points := run.series(key))
        ]
        return f"<section><h2>{escape(heading)}</h2>{plot(lines, marks)}</section>" if lines else ""

    # Several runs' parts each get their run's name.
    labels = [f"<h2>{escape(name)}</h2>" if len(runs) > 1 else "" for name in names]
    judged = [] if comparison else list(zip(labels, runs, strict=True))
    scored = [(label, run.scores) for label, run in judged if run.scores]
    logged = dict.fromkeys(key for run in runs for values in run.steps.values() for key in values)
    metrics = [key for key in logged if is_further_score(key) and key not in _REWARDS]
    curves = [plotted(key.replace("/", " ", 1), [key]) for key in metrics]
    page = [
        f"{_HEAD}{outcome.STYLE}</style><title>{title}</title><h1>",
        ", ".join(f'<span style="color:{colour}">{escape(name)}</span>' for _, name, colour in looks)
        + "</h1>",
        comparison.html if comparison else "",
        *(label + outcome.verdict_html(run.verdict()) for label, run in judged),
        "<main>",
        *(f"<section>{label}{outcome.scores_html(scores)}</section>" for label, scores in scored),
        plotted("Reward (dashed: evaluation)", _REWARDS),
        plotted("Loss (dashed: evaluation)"),
        *curves[:1],
        "</main>",
        *(label + outcome.examples_html(scores) for label, scores in scored),
        *(outcome.episodes_html([one for one in run.best_and_worst if one["messages"]]) for run in runs),
        "<h2>The run</h2>",
        _table([summary | {"run": name} for summary, name in zip(summaries, names, strict=True)] or [{}]),
        "<main>",
        *curves[1:],
        *(plotted(heading, keys) for heading, keys in _PLOTS.items()),
        "</main>",
    ]
    for heading, (rows_of, columns) in _TABLES.items():
        rows = [(name, row) for run, name, _ in looks for row in rows_of(run)]
        if listed := [{"run": name} | {key: row.get(key) for key in columns} for name, row in rows]:
            page.append(f"<h2>{heading}</h2>{_table(listed)}")
    mode = reduce(and_, (run.mode for run in runs), PUBLIC)
    write_atomically(to, "\n".join(page).encode(errors="replace"), mode)
    return summaries


def _is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open(encoding="utf-8", errors="replace") as stream:
        # Every release begins its pages with these lines.
        beginning = _HEAD.partition("<style>")[0]
        return stream.read(len(beginning)) in ("", beginning)


def _notes(file: Path) -> dict[str, Any]:
    """Return the whole numbers in a run.json, or none if the file is absent or is somebody else's."""
    try:
        notes = json.loads(file.read_bytes())
        notes = [*notes.items(), *(notes.get("evaluation") or {}).items()]
        return {key: value for key, value in notes if isinstance(value, int)}
    except (OSError, ValueError, AttributeError):
        return {}


def _entries(file: Path) -> list[dict[str, Any]]:
    """Return a JSON file's entries by step, or none if the file is absent or is somebody else's."""
    try:
        return [entry for entry in json.loads(file.read_bytes()) if isinstance(entry["step"], int)]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _table(rows: Sequence[dict[str, Any]]) -> str:
    header = [key.replace("_", " ") for key in rows[0]]
    return outcome.table([header, *([*map(_shown, row.values())] for row in rows)])


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_shown, value[:12])) + ("; ..." if len(value) > 12 else "") or "none"
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
