"""Breaks one rank's trace down by kind of work. Each moment counts for the first of KINDS that is active."""

import csv
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hp_profiler.window import PREFIX

KINDS = (
    "data",
    "checkpoint",
    "evaluation",
    "optimizer",
    "attention",
    "matmul",
    "other_compute",
    "communication",
    "overhead",
)
_ATTENTION = re.compile("attention|flash|fmha|^hp::attend$", re.I)
_MATMUL = re.compile(
    r"^aten::(_grouped_|_scaled_|add|b|badd|addb)?mm_?$|^hp::matmul$|gemm|nvjet|cutlass|convolution|mkldnn::_linear",
    re.I,
)
_COMMUNICATION = re.compile("^gloo:|nccl|c10d|record_param_comms", re.I)
# What a rank waits for, by the name of the operator that is under way.
_CAUSES = {
    "another stage": re.compile("send|recv", re.I),
    "all-gather": re.compile("all_?gather", re.I),
    "reduction": re.compile("reduce", re.I),
    "all-to-all": re.compile("all_?to_?all", re.I),  # On a CPU, the two above are made of these.
    "other collectives": re.compile(""),
}
_ORDER = (*KINDS[:-2], *_CAUSES, "overhead")
_OPERATOR = re.compile(r"^\w+::\w+$|CompiledFxGraph")


@dataclass(frozen=True)
class TimeBreakdown:
    """Where one rank's time went, in seconds per step."""

    steps: int
    seconds: dict[str, float]  # by kind of work
    operators: dict[str, float]  # each operator's self time
    idle: dict[str, float]  # the time in which its device computed nothing, by cause


def read_trace(file: Path) -> TimeBreakdown:
    """Read a Chrome trace that `Profiler` wrote."""
    events = [e for e in json.loads(file.read_bytes())["traceEvents"] if e.get("ph") == "X" and "dur" in e]
    steps = [e for e in events if e["name"].startswith(f"{PREFIX}step ") and e["cat"] == "user_annotation"]
    if not steps:
        raise ValueError(f"{file} has no step of hp-profiler's")
    kernels = [e for e in events if e["cat"] == "kernel"]
    on_thread = (e for e in events if e["tid"] == steps[0]["tid"])
    own = [e for e in on_thread if e["cat"] == "cpu_op" and _OPERATOR.search(e["name"])]
    work, spans = kernels or own, [(e, "overhead") for e in steps]
    for event in events:
        name = event["name"].removeprefix(PREFIX)
        # On an accelerator, the host is ahead of the optimizer's kernels.
        side = "gpu_user_annotation" if kernels and name == "optimizer" else "user_annotation"
        if event["name"] == PREFIX + name and name in KINDS and event["cat"] == side:
            spans.append((event, name))
        elif event["name"].startswith("gloo:"):
            spans.append((event, _kind(event["name"])))
    spent = _seconds_per_step(_time_by_kind(spans + [(e, _kind(e["name"])) for e in work]), len(steps))
    waits = {cause: spent[cause] for cause in _CAUSES}
    seconds = {kind: spent.get(kind, sum(waits.values())) for kind in KINDS}
    return TimeBreakdown(
        len(steps), seconds, _seconds_per_step(_self_times(work), len(steps)), _idle(seconds, waits)
    )


def _idle(seconds: dict[str, float], waits: dict[str, float]) -> dict[str, float]:
    return waits | {"data": seconds["data"], "Python": seconds["overhead"]}


def read_npu_table(file: Path) -> TimeBreakdown:
    """Read torch_npu's step_trace_time.csv, which does not tell kinds of compute apart."""
    with file.open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    columns = {
        "other_compute": "Computing",
        "communication": "Communication(Not Overlapped)",
        "overhead": "Free",
    }
    totals = dict.fromkeys(KINDS, 0.0) | {
        kind: sum(float(row[column]) for row in rows) for kind, column in columns.items()
    }
    seconds = _seconds_per_step(totals, len(rows))
    return TimeBreakdown(len(rows), seconds, {}, _idle(seconds, {"collectives": seconds["communication"]}))


def _seconds_per_step(microseconds: dict[str, float], steps: int) -> dict[str, float]:
    return {name: total / 1e6 / steps for name, total in microseconds.items()}


def _kind(name: str) -> str:
    if _COMMUNICATION.search(name):
        return next(cause for cause, pattern in _CAUSES.items() if pattern.search(name))
    kinds = ((_ATTENTION, "attention"), (_MATMUL, "matmul"))
    return next((kind for pattern, kind in kinds if pattern.search(name)), "other_compute")


def _time_by_kind(spans: list[tuple[dict[str, Any], str]]) -> dict[str, float]:
    """Return the microseconds of each kind, from a sweep over the starts and ends of the spans."""
    edges = sorted(edge for e, kind in spans for edge in ((e["ts"], 1, kind), (e["ts"] + e["dur"], -1, kind)))
    active, totals, since = Counter[str](), dict.fromkeys(_ORDER, 0.0), 0.0
    for at, change, kind in edges:
        if active["overhead"] > 0:  # inside a step
            totals[next(kind for kind in _ORDER if active[kind] > 0)] += at - since
        active[kind] += change
        since = at
    return totals


def _self_times(events: list[dict[str, Any]]) -> dict[str, float]:
    """Return each operator's self time in microseconds, which leaves out the operators that it called."""
    totals: dict[str, float] = {}
    around: list[dict[str, Any]] = []
    for event in sorted(events, key=lambda e: (str(e["tid"]), e["ts"], -e["dur"])):
        while around and (
            around[-1]["tid"] != event["tid"] or around[-1]["ts"] + around[-1]["dur"] <= event["ts"]
        ):
            around.pop()
        if around:
            totals[around[-1]["name"]] -= event["dur"]
        totals[event["name"]] = totals.get(event["name"], 0) + event["dur"]
        around.append(event)
    return totals
