"""Printing what would be trained on."""

import os
import sys

from hp_base import note, say, write
from hp_data import Report, Sharing
from hp_trainer.config.schema import Config
from hp_trainer.trainer.sharing import shortest_shared_run

_SAMPLES_SHOWN = {"debug": 10, "info": 2}


def prefix_savings(report: Report, config: Config) -> Sharing:
    """Return how much of the data shared prefixes would save."""
    return report.sharing(config.training.global_batch_size, shortest_shared_run(config))


def print_report(
    report: Report,
    config: Config,
    level: str | None,
    show: int | None = None,
    *,
    warn_on_stdout: bool = False,
) -> None:
    """Print the summary and the warnings. A level adds the savings and the histogram, and `info` samples."""
    for line in [*report.summary(), *([prefix_savings(report, config)] if level else [])]:
        say(f"data: {line}")
    for warning in report.warnings():
        if warn_on_stdout:
            say(f"data: {warning}")
        else:
            note(warning)
    if level is not None:
        say("\n".join(report.histogram()))
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if samples := report.samples(_SAMPLES_SHOWN.get(level or "", 0) if show is None else show, colour=colour):
        say("\nWhat is learned is " + ("green." if colour else "in double brackets."))
        write("\n".join(samples))  # They are printable already, and may have colours.
