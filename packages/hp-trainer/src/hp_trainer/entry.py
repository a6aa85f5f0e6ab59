"""Training from Python."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_trainer.app import App
from hp_trainer.config.reading import read_file, validate
from hp_trainer.events import Result
from hp_trainer.output import quieten_if_asked


def train(config: Mapping[str, Any] | str | os.PathLike[str], *, app: App | None = None) -> Result:
    """Train, resume if `output_dir` holds this run, and export. `config` is a YAML file, or its content.

    Under torchrun, or inside a process group, every rank calls this. Raises InputError or TrainingError.
    """
    began = time.time()
    checked = validate(config if isinstance(config, Mapping) else read_file(Path(config)))
    quieten_if_asked()
    from hp_trainer.commands.train import run_training

    return run_training(checked, app, began=began)
