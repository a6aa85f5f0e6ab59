"""`data`: what would be trained on."""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import date

from hp_data import Report
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, as_input_errors
from hp_trainer.inputs import read_inputs
from hp_trainer.output import note
from hp_trainer.sharing import saving

_SHOWN = {"debug": 10, "info": 2}


def show_data(config: Config, app: App, *, show: int | None, as_json: bool) -> None:
    if show is not None and show < 0:
        raise InputError(f"--show {show} is below 0.\nGive the number of samples to show.")
    with as_input_errors(), redirect_stdout(sys.stderr):
        inputs = read_inputs(config, date.today(), app)
    report = Report(inputs.dataset, inputs.tokenizer)
    if as_json:
        for warning in report.warnings():
            note(warning)
        print(json.dumps(report.as_json(show or 0) | {"sharing": asdict(saving(report, config))}))
    else:
        print_report(report, config, "info", show, warn_on_stdout=True)


def print_report(
    report: Report,
    config: Config,
    level: str | None,
    show: int | None = None,
    *,
    warn_on_stdout: bool = False,
) -> None:
    """The summary and warnings always; with a level the saving and the histogram; from `info` on, samples."""
    for line in [*report.summary(), *([saving(report, config)] if level else [])]:
        _say(f"data: {line}")
    for warning in report.warnings():
        _say(f"data: {warning}") if warn_on_stdout else note(warning)
    if level is not None:
        _say(*report.histogram())
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if samples := report.samples(_SHOWN.get(level or "", 0) if show is None else show, colour=colour):
        _say("\nWhat is learned is " + ("green." if colour else "in double brackets."), *samples)


def _say(*lines: str) -> None:
    """Data holds characters that an ASCII or Windows console has no code for."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), flush=True)
