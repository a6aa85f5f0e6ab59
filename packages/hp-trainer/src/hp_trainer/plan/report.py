"""`plan`: what fits, and which layout to use."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import date
from typing import Any

from hp_base import counted, note, say
from hp_data import Report
from hp_mesh import Layout
from hp_models import probe
from hp_trainer.app import App
from hp_trainer.choices.from_data import read_and_choose
from hp_trainer.config.reading import as_arguments
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import with_app_choices
from hp_trainer.data.report import prefix_savings
from hp_trainer.memory.estimate import GB, USABLE
from hp_trainer.plan.advice import Advice, advise
from hp_trainer.plan.layouts import fewest_ranks
from hp_trainer.plan.machines import NODE, Machines
from hp_trainer.plan.pace import Pace, assumptions
from hp_trainer.plan.search import Candidate, Search, process_memory
from hp_trainer.trainer.model.builder import with_adapter_settings

_ROWS = 8


def show_plan(
    config: Config, app: App, *, devices: int | None, memory: int | None, network: float, as_json: bool
) -> None:
    """Search the layouts, and print what fits or what would."""
    with redirect_stdout(sys.stderr):
        machines = Machines.meant(config, devices or fewest_ranks(config), memory, network)
        choices, data = read_and_choose(with_app_choices(config, app), date.today(), app)
        source = data.preprocessor.source
        config = with_adapter_settings(choices.config, source)
        path = probe(source.config, trust_remote_code=source.trust_remote_code)
        search = Search(config, app, data, path, machines, process_memory())
        # An app's own engine captures a graph for each dry run, which is slow.
        candidates = search.checked(search.ranked(machines), machines, spare=app.engine is None)
        best = candidates[0]
        advice = [] if best.fits else list(advise(search, machines, best))
        forecast = _forecast(search.forecast(best, machines)) if best.fits and not machines.on_cpu else []
    assumed = assumptions(machines, machines.tflops(config, search.dtype))
    records, ranks = config.training.global_batch_size, best.size.layout.dp
    sharing = prefix_savings(Report(data.dataset, data.preprocessor.tokenizer), config)
    if path.note:
        note(path.note)
    if best.fits and not machines.on_cpu and best.host > (here := machines.device.host_memory or best.host):
        note(f"each rank needs {best.host / GB:,.1f} GB of host memory, and has {here / GB:,.1f} GB here")
    if best.fits and len(search.workload.usual) < ranks:
        note(
            f"{records} records a step leave some of {ranks} data ranks idle; raise "
            "training.global_batch_size"
        )
    if as_json:
        answer = {
            "fits": best.fits,
            "overrides": as_arguments(best.overrides) if best.fits else [],
            "peak_memory_gb": best.peak / GB,
            "host_memory_gb": best.host / GB,
            **_as_json(machines),
            "parameters": sum(parameter.numel() for parameter in search.model.parameters()),
            "precision": search.precision,
            "candidates": [_row(candidate) for candidate in candidates],
            "advice": [{"change": a.change, **_as_json(a.machines), **_row(a.candidate)} for a in advice],
            "forecast": forecast,
            "sharing": asdict(sharing) | {"text": str(sharing)},
            "assumptions": assumed,
        }
        print(json.dumps(answer))
        return
    _describe(search, machines, str(sharing))
    _tabulate(candidates)
    print(f"\nA layout fits in {USABLE:.0%} of a device's memory. Step times assume {assumed}.\n")
    if forecast and machines.count > 1:
        _tabulate_forecast(forecast)
    if best.fits:
        _recommend(best, machines, search.workload.steps)
    else:
        _advise(best, advice)


def _as_json(machines: Machines) -> dict[str, Any]:
    kind = machines.one.torch.type
    return {"device": kind, "devices": machines.count, "device_memory_gb": machines.memory / GB}


def _row(one: Candidate) -> dict[str, Any]:
    return {
        "layout": str(one.size.layout),
        "fits": one.fits,
        "overrides": as_arguments(one.overrides),
        "peak_memory_gb": one.peak / GB,
        "host_memory_gb": one.host / GB,
        "memory_gb": {part: size / GB for part, size in one.parts.items()},
        "sampling_memory_gb": one.sampling / GB,
        "communicated_gb": one.pace.sent / GB,
        "step_seconds": one.pace.seconds,
        "dry_run": one.dry_run,
        "note": one.note,
    }


def _forecast(paces: list[tuple[Layout, Pace]]) -> list[dict[str, Any]]:
    return [
        {
            "devices": layout.world_size,
            "layout": str(layout),
            "communicated_gb": pace.sent / GB,
            "step_seconds": pace.seconds,
            "efficiency": paces[0][1].seconds / pace.seconds,
        }
        for layout, pace in paces
    ]


def _describe(search: Search, machines: Machines, sharing: str) -> None:
    parameters, workload = list(search.model.parameters()), search.workload
    longest = search.data.profile.longest
    total, trained = sum(p.numel() for p in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    share = "all" if trained == total else f"{trained:,}"
    say(f"model: {search.data.preprocessor.source.name}, {total:,} parameters, {share} trained")
    print(
        f"data: {counted(workload.steps, 'step')} of "
        f"{counted(search.config.training.global_batch_size, 'record')}, about "
        f"{sum(map(len, workload.usual)):,} tokens each; the longest sample has {longest:,}"
    )
    print(f"data: {sharing}")
    print(f"devices: {machines}, in {search.precision}\n")


def _tabulate(candidates: list[Candidate]) -> None:
    shown, parts = candidates[:_ROWS], list(candidates[0].parts)
    rows = [["layout", "recompute", "tokens", *parts, "peak GB", "sent GB", "step s", "fits"]]
    for one in shown:
        sizes = [*(one.parts.get(part, 0) for part in parts), one.peak, one.pace.sent]
        rows.append(
            [
                str(one.size.layout),
                one.parallel.activation_checkpointing,
                f"{one.tokens:,}" if one.tokens else "-",
                *(f"{size / GB:,.{1 if size > 10 * GB else 2}f}" for size in sizes),
                f"{one.pace.seconds:,.1f}",
                ("yes" if one.fits else "no") + ("" if one.dry_run else "*"),
            ]
        )
    _print_table(rows)
    if not all(one.dry_run for one in shown):
        print("* by arithmetic alone")
    for one in (one for one in shown if one.note):
        print(f"* {one.size.layout}: {one.note}")
    if len(candidates) > len(shown):
        print(f"--json lists all {len(candidates)} layouts.")


def _tabulate_forecast(forecast: list[dict[str, Any]]) -> None:
    print("A forecast, not a measurement, for more devices with the same tokens on each:")
    forms = {
        "layout": "",
        "devices": ",",
        "communicated_gb": ",.1f",
        "step_seconds": ",.1f",
        "efficiency": ".0%",
    }
    rows = [[format(one[key], form) for key, form in forms.items()] for one in forecast]
    _print_table([["layout", "devices", "sent GB", "step s", "efficiency"], *rows])
    print()


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        print(first.ljust(widths[0]), *map(str.rjust, others, widths[1:]), sep="  ")


def _arguments(one: Candidate, machines: Machines) -> str:
    """Return a layout's command-line arguments. torchrun or Slurm starts more ranks than a node holds."""
    start = ["--nproc", str(machines.count)] if 1 < machines.count <= NODE else []
    return shlex.join([*start, *as_arguments(one.overrides)])


def _recommend(best: Candidate, machines: Machines, steps: int) -> None:
    minutes = steps * best.pace.seconds / 60
    takes = f"{minutes / 60:,.1f} hours" if minutes > 90 else f"{max(minutes, 1):.0f} min"
    host = "" if machines.on_cpu else f", {best.host / GB:,.1f} GB of the host for each"
    print(f"Use {best.size.layout}: {best.peak / GB:,.2f} GB a device{host}, and roughly {takes} in all.")
    if best.sampling:
        print(f"Sampling takes {best.sampling / GB:,.2f} GB between the updates; its time is not counted.")
    arguments = _arguments(best, machines)
    print(f"Add to train:\n  {arguments}" if arguments else "The config needs no change.")


def _advise(closest: Candidate, advice: list[Advice]) -> None:
    print(f"Nothing fits: the leanest layout needs {closest.peak / GB:,.2f} GB a device.")
    for one in advice:
        best = one.candidate
        print(f"It would with {one.change} ({best.size.layout}, {best.peak / GB:,.2f} GB a device):")
        print(f"  {_arguments(best, one.machines)}")
    if not advice:
        print(
            "Neither LoRA, quantization, shorter samples nor more such devices would; it takes larger ones."
        )
