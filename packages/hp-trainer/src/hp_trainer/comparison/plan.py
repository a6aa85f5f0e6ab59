"""What a sweep will try, decided once and kept in its sweep.json."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from itertools import product
from pathlib import Path
from typing import Any

from hp_base import InputError, digest, without_secrets
from hp_base.yaml_text import as_one_line
from hp_trainer.app import App
from hp_trainer.checkpoint.state import read_versioned, write_versioned
from hp_trainer.choices.choices import Choices
from hp_trainer.choices.from_data import read_and_choose
from hp_trainer.comparison.rungs import rungs_for
from hp_trainer.config.objects import entries_of
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import TrainingData, with_app_choices
from hp_trainer.data.schedule import Schedule
from hp_trainer.folder.files import SWEEP, RunFolder
from hp_trainer.folder.ownership import is_foreign
from hp_trainer.run.prepare import prepare
from hp_trainer.runtime.mesh import open_mesh
from hp_trainer.runtime.supervisor import Supervisor

Tried = Mapping[str, Sequence[Any]]  # each dotted key's values

_FACTORS, _MOST_SETTINGS = (1 / 4, 1 / 2, 1, 2, 4), 64
_SWEEPS_OWN = (
    "output_dir",
    "training.stop_at_step",
    "training.eval_at",
    "eval.base_dir",
    "checkpoint.resume",
)
# A sweep goes on under other values of these.
_MAY_CHANGE = ("training.max_minutes", "training.timeout", "training.device", "accelerator.", "fsdp_config.")


@dataclass(frozen=True)
class Plan:
    """Run `at` has the folder `names[at]`, and the keys in `settings[at]` and `shared`."""

    settings: list[dict[str, Any]]
    names: list[str]
    stops: list[list[int]]  # each run's step at each rung
    shared: dict[str, Any]
    asked: str  # a digest of the command that it was made for
    best: str | None = field(default=None)  # the winner's name, once its model is in place

    @classmethod
    def open(cls, app: App, config: Config, tried: Tried, out: Path) -> "Plan":
        """Return the folder's plan, or else check every setting and make one. This writes nothing."""
        given = {k: v for k, v in config.flat().items() if not k.startswith(_MAY_CHANGE)}
        changed = {k: v for k, v in given.items() if "." not in k or config.sets(k)}
        asked = digest(without_secrets(repr([changed, list(tried.items())])))
        if not (out / SWEEP).exists():
            if out.exists() and not (
                out.is_dir() and {file.name for file in out.iterdir()} <= {".lock", f".{SWEEP}.draft"}
            ):
                raise InputError(f"{out} is not empty, and holds no sweep.\nGive another --out.")
            return cls._make(app, config, tried, asked)
        saved = {} if is_foreign(out / SWEEP) else read_versioned(out / SWEEP)
        if saved.get("asked") != asked:
            raise InputError(
                f"{out} holds a sweep of other settings.\nGive its own command to go on, or another --out."
            )
        return cls(**{key: value for key, value in saved.items() if key != "format_version"})

    def save(self, out: Path) -> None:
        write_versioned(out / SWEEP, asdict(self))

    @classmethod
    def _make(cls, app: App, config: Config, tried: Tried, asked: str) -> "Plan":
        for key in _SWEEPS_OWN:
            if key in tried or (key != "output_dir" and config.flat()[key] not in (None, [], "auto")):
                raise InputError(f"{key} is set, and a sweep sets it for each run.\nLeave it out.")
        if config.checkpoint.export is False:
            raise InputError("checkpoint.export=false would leave the sweep without a model.\nLeave it out.")
        if (count := math.prod(map(len, tried.values()))) > _MOST_SETTINGS or (tried and count < 2):
            raise InputError(
                f"--try gives {count:,} settings, and a sweep takes 2 to {_MOST_SETTINGS}.\nChange it."
            )
        settings = [dict(zip(tried, values, strict=True)) for values in product(*tried.values())]
        configs = [overridden(config, keys) for keys in settings]
        shared = _shared_keys(app, configs[0], tried)
        if not tried:
            own = _own_rate(app, overridden(config, shared))
            rate, shared = own.pop("optimizer.lr"), shared | own
            settings = [{"optimizer.lr": float(f"{rate * factor:.3g}")} for factor in _FACTORS]
        held_out, stops = set(), []
        for keys in settings:
            choices, data = _read(app, overridden(config, shared | keys))
            held_out.add(data.dataset.eval_corpus.records["content"][data.dataset.eval_records].tobytes())
            stops.append(_stops(choices.config, data.dataset.epoch_size, len(settings)))
        if len(held_out) > 1:
            raise InputError(
                "these settings would hold out different records, so their scores could not be compared.\n"
                "Give the same to all with data.eval_source."
            )
        return cls(settings, [_name(at, keys) for at, keys in enumerate(settings, 1)], stops, shared, asked)


def _stops(config: Config, records: int, settings: int) -> list[int]:
    training, total = config.training, Schedule(config, records).total
    every = training.eval_steps or training.eval_epochs * math.ceil(records / training.global_batch_size)
    return [rung.step(total, every) for rung in rungs_for(settings)]


def _read(app: App, config: Config) -> tuple[Choices, TrainingData]:
    """The tokens come from the cache after the first call, unless a setting changes them."""
    return read_and_choose(with_app_choices(config, app), date.today(), app)


def _shared_keys(app: App, config: Config, tried: Tried) -> dict[str, Any]:
    """Return the choices that must be the same for all, so that they are scored on the same records."""
    choices, data = _read(app, config)
    if not (len(data.dataset.eval_records) or (choices.survey and choices.survey.kind == "facts")):
        if config.sets("data.eval_fraction"):
            raise InputError("a sweep needs evaluation data.\nSet data.eval_source or data.eval_fraction.")
        few = {"data.eval_fraction": 0.2}
        return few | _shared_keys(app, overridden(config, few), tried)
    if not (len(data.dataset.eval_records) or choices.config.eval.in_training):
        raise InputError("a sweep needs evaluation data.\nSet data.eval_source or data.eval_fraction.")
    keys = ("data.eval_fraction", "eval.in_training")
    return {key: choices.keys[key] for key in keys if key in choices.keys and key not in tried}


def _own_rate(app: App, config: Config) -> dict[str, Any]:
    """Return the rate that `train` would take, with any warm-up that it chooses beside it."""
    if config.sets("optimizer.lr"):
        return {"optimizer.lr": config.optimizer.lr}
    alone = config.model_copy(
        update={name: type(getattr(config, name))() for name in ("accelerator", "fsdp_config")}
    )
    functions = entries_of(config.flat(), ("eval.metrics", *config.function_keys))
    with open_mesh(alone) as (mesh, device):
        supervisor = Supervisor(mesh, config.training, time.time(), owns_process=False)
        folder = RunFolder(Path(str(config.output_dir), "runs", "rate"))
        run = prepare(alone, app, folder, supervisor, device, functions)
    warm_up = {key: value for key, value in run.choices.keys.items() if key.startswith("lr_scheduler.")}
    return {"optimizer.lr": run.config.optimizer.lr} | warm_up


def _name(number: int, settings: Mapping[str, Any]) -> str:
    parts = (f"{key.rpartition('.')[2]}={as_one_line(value)}" for key, value in settings.items())
    return re.sub(r"[^\w.=-]+", "_", "_".join([str(number), *parts]), flags=re.ASCII)[:60]
