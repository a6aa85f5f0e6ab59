"""`hp_trainer.train`: a whole run, from Python. Importing this loads no torch."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_base import InputError
from hp_trainer.app import TEXT_SFT, App
from hp_trainer.config.objects import with_stored_records, without_functions
from hp_trainer.config.reading import content_of, validate
from hp_trainer.errors import NeedsPostTraining
from hp_trainer.events import Result
from hp_trainer.runtime.process import quiet_libraries


def train(config: Mapping[str, Any] | str | os.PathLike[str], *, app: App | None = None) -> Result:
    """Train, resume if `output_dir` holds this run, and export. `config` is a YAML file, or its content.

    A data source may also be a list of dicts, a `datasets.Dataset` or a DataFrame, and a callback or a
    metric a function. Under torchrun, or inside a process group, every rank calls this. It raises InputError
    or TrainingError.
    """
    began, app = time.time(), app or TEXT_SFT
    content, functions = without_functions(content_of(config), app.schema.function_keys)
    with quiet_libraries():
        file = None if isinstance(config, Mapping) else Path(config)
        checked = validate(with_stored_records(content, _store), schema=app.schema, file=file)
        from hp_trainer.run.train import run_training

        try:
            return run_training(checked, app, began=began, owns_process=False, given=functions)
        except NeedsPostTraining as error:
            other = "" if app.algorithm or app.media else "\nhp_post_train.train learns from bad answers too."
            raise InputError(f"{error}{other}") from None


def _store(records: Any, key: str) -> str:
    from hp_data import save_records

    return save_records(records, key)
