"""Printing what would be trained on."""

import os
import sys
from collections.abc import Sequence

from hp_base import note, say, write
from hp_data import Report, Sharing
from hp_sampling import Labels
from hp_trainer.config.schema import Config
from hp_trainer.trainer.sharing import shortest_shared_run

_LABELS_SHOWN = 4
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


def print_choices(lines: Sequence[str], labels: Labels | None) -> None:
    """Print the labels, if the answers are such, and the keys that hp has chosen."""
    if labels:
        more = ", ..." if len(labels.names) > _LABELS_SHOWN else ""
        names = ", ".join(labels.names[:_LABELS_SHOWN]) + more
        say(f"labels: answers are chosen among {len(labels.names):,} ({names}); data.labels=off frees them")
    for line in lines:
        say(f"chosen: {line}")
