"""`hp_trainer.evaluate` and `hp_trainer.predict`. Importing this loads no torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hp_base import InputError
from hp_trainer.app import TEXT_SFT, App
from hp_trainer.config.objects import with_stored_records, without_functions
from hp_trainer.errors import explaining_out_of_memory
from hp_trainer.events import Prediction
from hp_trainer.runtime.process import quiet_libraries

Folder = str | os.PathLike[str]


def evaluate(
    dir: Folder, data: Any = None, *, base: bool = True, app: App | None = None, **keys: Any
) -> dict[str, Any]:
    """Score a run, a model or an adapter, and return what `eval --json` prints.

    `data` is whatever `data.source` takes, or a list of questions; without it, a run's held-out records are
    scored. `keys` are a config's, dotted or by section, and a metric may be a function. `base=False` leaves
    out the model that the run began with. It raises InputError or TrainingError.
    """
    name, app = _name_of(dir), app or TEXT_SFT
    sections, functions = without_functions(_by_section(keys), app.schema.function_keys)
    with _as_a_library():
        from hp_data import save_records
        from hp_trainer.inference.evaluate import EvalOptions, evaluate
        from hp_trainer.inference.given_data import GivenData

        addresses, settings = (None, []) if data is None else GivenData.of(data)
        settings = [*settings, *_dotted(with_stored_records(sections, save_records))]
        return evaluate(app, EvalOptions(name, settings, addresses, None, None, base, True, functions))


def predict(dir: Folder, data: Any, *, app: App | None = None, **keys: Any) -> list[Prediction]:
    """Return a run's, a model's or an adapter's greedy answer to each record, in order.

    `data` and `keys` are as in `evaluate`. A record that cannot be answered raises InputError.
    """
    name, app = _name_of(dir), app or TEXT_SFT
    sections, _ = without_functions(_by_section(keys), app.schema.function_keys)
    with _as_a_library():
        from hp_trainer.inference.given_data import GivenData
        from hp_trainer.inference.predict import predict

        addresses, settings = GivenData.of(data)
        return predict(app, name, addresses, [*settings, *_dotted(sections)])


def _name_of(folder: object) -> str:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(
            f"dir is a {type(folder).__name__}.\nGive a model's name or a folder, such as result.output_dir."
        )
    return str(os.fspath(folder))


def _by_section(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Gather dotted keys into their sections, beside those that were given as a section."""
    sections: dict[str, Any] = {}
    for key, value in keys.items():
        section, _, name = key.partition(".")
        value = {name: value} if name else value
        merges = isinstance(value, Mapping) and isinstance(sections.get(section), Mapping)
        sections[section] = {**sections[section], **value} if merges else value
    return sections


def _dotted(sections: Mapping[str, Any]) -> list[tuple[str, Any]]:
    keys: dict[str, Any] = {}
    for section, value in sections.items():
        is_section = isinstance(value, Mapping)
        keys |= (
            {f"{section}.{name}": item for name, item in value.items()} if is_section else {section: value}
        )
    if keys.get("generation.temperature") == 0:
        keys["generation.temperature"] = None  # That is greedy too, and a GRPO run's config refuses 0.
    return list(keys.items())


@contextmanager
def _as_a_library() -> Iterator[None]:
    """Keep the caller's random state, and give advice in the call's terms."""
    import torch

    try:
        with quiet_libraries(), explaining_out_of_memory(), torch.random.fork_rng(devices=[]):
            yield
    except InputError as error:
        if " with --data" not in str(error):
            raise
        raise InputError(str(error).replace(" with --data", " in the argument `data`")) from None
