"""Which prompts a run's model was trained on, so that nothing calls them held out."""

import io
import os
from contextlib import suppress
from datetime import date
from itertools import product
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from hp_base import PRIVATE, InputError, cache_root, digest, private_cache, write_atomically
from hp_data import DataError, Dataset, LearnFrom, PromptSet, load_dataset
from hp_models import ModelError
from hp_trainer.app import App
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.config.reading import read_saved, validate
from hp_trainer.config.schema import Config
from hp_trainer.data import held_out_list
from hp_trainer.data.sources import open_preprocessor, sources_of

# It lies beside the exports and not in them, since they are published and a guessed prompt can be looked up.
FILE = "trained_prompts.npy"
OLD_RULES = 2  # the reader version with which every earlier run is read
# An export's tokenizer has these edits in it already.
_IN_THE_EXPORT: dict[str, Any] = {
    "model.chat_template": None,
    "model.new_tokens": [],
    "model.eos_token": None,
    "data.tool_format": "template",
}


def save_prompts(run: Path, prompts: PromptSet, mode: int) -> None:
    np.save(content := io.BytesIO(), prompts.distinct())
    write_atomically(run / FILE, content.getvalue(), mode)


def saved_prompts(run: Path) -> PromptSet | None:
    """Return the prompts that a run has saved. Runs of earlier releases have not."""
    try:
        return PromptSet(np.load(run / FILE))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(
            f"{run / FILE} cannot be read ({error}), so it is unknown what the model was trained on.\n"
            "Restore it, or name a copy of the model outside the run."
        ) from None


def run_of(model: str) -> Path | None:
    """Return the run whose export this is, or the cache's folder that has that run's prompts."""
    given = Path(model).expanduser()
    for folder in (Path(os.path.normpath(given.absolute())), Path(os.path.realpath(given))):
        is_epoch = folder.parent.name == "exports" and folder.name.startswith("epoch_")
        run = folder.parent.parent if is_epoch else folder.parent
        if (is_epoch or folder.name in ("model", "adapter")) and (run / "run.json").is_file():
            return run
    with suppress(OSError):
        for folder in (given, *([given.parent] if given.name == "adapter" else [])):
            if (entry := cache_root() / "trained" / _stamp_of(folder)).is_dir():
                return entry
    return None


def remember_export(run: Path, folder: Path) -> None:
    """Keep a run's prompts for an export outside it. They are found by its weights' sizes and times."""
    with suppress(OSError, InputError):
        if prompts := saved_prompts(run):
            (entry := private_cache("trained") / _stamp_of(folder)).mkdir(exist_ok=True)
            save_prompts(entry, prompts, PRIVATE)


def _stamp_of(folder: Path) -> str:
    weights = {file.name: file.stat() for file in sorted(folder.glob("*.safetensors"))}
    return digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in weights.items()])


def trained_prompts(run: Path | None, app: App, config: Config, *, own: bool = False) -> PromptSet | None:
    """Return the prompts of a run and of those that it went on from, or None where they are unknown.

    The other arguments are `old_dataset`'s, for runs that saved none.
    """
    tables: list[NDArray[Any]] = []
    visited = set[Path]()
    while run and run not in visited:
        if saved := saved_prompts(run):
            return PromptSet(saved.table, *tables)
        if not (dataset := old_dataset(run, app, config, own=own and not visited)):
            break
        visited.add(run)
        tables.append(dataset.trained_prompts.table)
        run = run_of(_saved_config(run, {}).model.name_or_path)
    return PromptSet(*tables) if tables else None


def identify_tokens(dataset: Dataset) -> dict[str, Any]:
    """Return what a checkpoint keeps of the training records' tokens."""
    return {"records": len(dataset.records), "sha256": dataset.corpus.digest(dataset.records)[:16]}


def old_dataset(run: Path, app: App, config: Config, *, own: bool) -> Dataset | None:
    """Make the data set of a run that saved no prompts again, or return None if its data has changed.

    `config` is the present command's. If it is the run's `own`, it says where the data is now. Otherwise
    nothing is downloaded. The base model is needed only if the export's tokenizer gives other tokens.
    """
    given: dict[str, Any] = {"model.trust_remote_code": config.model.trust_remote_code}
    if own:
        given["data.source"] = config.data.model_dump()["source"]
    exported = _IN_THE_EXPORT | {"model.name_or_path": str(run / "model")}
    states = sorted(run.glob("checkpoints/step_*/state.json"))
    # The run may be another app's, whose method cannot be read here.
    for keys, learn_from in product((exported, {}), get_args(LearnFrom)):
        with suppress(InputError, DataError, ModelError, OSError):
            saved = _saved_config(run, keys | given)
            sources = sources_of(saved.data.source)
            if saved.data.streaming or (not own and any("://" in source.address for source in sources)):
                return None
            record = Checkpoint.read(states[-1].parent).record if states else None
            written = date.fromtimestamp((run / "config.yaml").stat().st_mtime)
            today = date.fromisoformat(record.today) if record else written
            preprocessor = open_preprocessor(saved, today, app, OLD_RULES, learn_from)
            settings = preprocessor.settings
            dataset = load_dataset(sources, preprocessor.tokenizer, settings)
            listed = [line["record"] for line in held_out_list.read(run)] if settings.eval_fraction else []
            same_tokens = not record or identify_tokens(dataset) in record.identity.values()
            if same_tokens and listed == dataset.eval_split.tolist():
                return dataset
    return None


def _saved_config(run: Path, keys: dict[str, Any]) -> Config:
    """Return the part of a run's config that decides its data set."""
    saved = read_saved(run / "config.yaml", Config)
    content: dict[str, Any] = {
        section: saved[section] for section in ("version", "model", "data") if section in saved
    }
    content["training"] = {
        key: value for key, value in (saved.get("training") or {}).items() if key == "seed"
    }
    return validate(content, keys.items())
