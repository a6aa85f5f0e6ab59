"""A classifier's labels.json: its labels, and the temperature that calibrates each evaluated step."""

from dataclasses import replace
from pathlib import Path

from hp_sampling import Labels
from hp_trainer.checkpoint.state import read_versioned, write_versioned
from hp_trainer.folder.ownership import is_foreign

FILE = "labels.json"


def save_labels(run: Path, labels: Labels, mode: int, step: int | None = None) -> None:
    """Write the labels, with the temperature of a `step`. Those of other steps stay, if the labels do."""
    saved = read_versioned(run / FILE) if (run / FILE).is_file() else {}
    temperatures = saved["temperatures"] if saved.get("labels") == list(labels.names) else {}
    temperatures |= {} if step is None else {str(step): labels.temperature}
    write_versioned(run / FILE, {"labels": labels.names, "temperatures": temperatures}, mode)


def saved_labels(run: Path, step: int | None) -> tuple[Labels, bool] | None:
    """Return a run's labels with a step's temperature, and whether one was fitted."""
    if not (run / FILE).is_file() or is_foreign(run / FILE):
        return None
    saved = read_versioned(run / FILE)
    labels, temperature = Labels(tuple(saved["labels"])), saved["temperatures"].get(str(step))
    return replace(labels, temperature=temperature or 1.0), bool(temperature)
