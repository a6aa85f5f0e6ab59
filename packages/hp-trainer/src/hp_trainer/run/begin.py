"""The first writes to a run's folder, once every check has passed."""

import itertools
import os
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hp_base import PRIVATE, PUBLIC, InputError, digest, mode_for, write_atomically
from hp_data import StreamedDataset
from hp_trainer.checkpoint.identity import OF_THE_UPDATES, differences
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.config.reading import to_yaml
from hp_trainer.config.schema import Config
from hp_trainer.data import held_out_list, stream_file, trained
from hp_trainer.evaluation.card import note_evaluation
from hp_trainer.folder import labels
from hp_trainer.folder.files import RunFolder
from hp_trainer.folder.lock import Lock
from hp_trainer.folder.ownership import ABNORMAL_RECORD, is_foreign
from hp_trainer.memory.estimate import GB, checkpoint_bytes
from hp_trainer.run.prepare import RunSpec
from hp_trainer.trainer.storage import model_files

_ORIGINAL_CONFIG = "config.original.yaml"


def check_room(run: RunSpec) -> str | None:
    """Refuse a disk without room for a checkpoint and the export. Return a caution if it may fill up."""
    folder, spec, keep = run.folder, run.setup.spec, run.config.checkpoint.keep
    checkpoint = checkpoint_bytes(spec.model, spec.groups) if run.progress.step < run.schedule.stop else 0
    export = run.setup.loader.nbytes if run.config.checkpoint.export else 0
    # What a kill has left half written is about to be removed.
    places = (".*.draft/*", "*/.*.draft/*")
    drafts = (file for pattern in places for file in folder.path.glob(pattern) if file.is_file())
    free = shutil.disk_usage(folder.nearest()).free + sum(file.stat().st_size for file in drafts)
    least, most = checkpoint + export, max(keep + 1 - len(folder.steps()), 1) * checkpoint + export
    has = f"{folder.path} has {free / GB:,.2f} GB free"
    if free < least:
        raise InputError(
            f"{has}, and a checkpoint and the export need {least / GB:,.2f} GB.\n"
            "Make room, give another --out, or train fewer weights with lora.rank=16."
        )
    return f"{has}, and checkpoint.keep={keep} may need {most / GB:,.2f}" if free < most else None


def refuse_foreign_files(run: RunSpec) -> None:
    """Refuse a run that would overwrite a file of the user's."""
    folder, config, served = run.folder, run.config, model_files(run.setup.loader)
    epochs_done = run.schedule.epochs_done
    written = {
        "metrics.jsonl": True,
        held_out_list.FILE: config.data.eval_fraction,
        trained.FILE: True,
        stream_file.FILE: config.data.streaming,
        labels.FILE: run.data.labels,
        "answers.json": config.monitor.eval_answers,
        "model_integration.json": config.model_integration.mode != "off",
    }
    foreign = [name for name, due in written.items() if due and is_foreign(folder.path / name)]
    foreign += [
        name for name, how in run.algorithm.logs.items() if is_foreign(folder.path / name, begins=how)
    ]
    if run.held_out:
        files = folder.evaluation_files().items()
        foreign += [f"eval/{file.name}" for file, kind in files if is_foreign(file, kind)]
        foreign += (
            ["eval"] if os.path.lexists(folder.scores.parent) and not folder.scores.parent.is_dir() else []
        )
    original, given = folder.path / _ORIGINAL_CONFIG, folder.config
    # A run that was killed at once may have made that copy.
    is_copy = original.is_file() and given.is_file() and original.read_bytes() == given.read_bytes()
    if os.path.lexists(original) and not (is_copy or folder.noted("run_id")):
        foreign.append(original.name)
    if foreign:
        raise InputError(
            f"{folder.path} holds {', '.join(foreign)}, which the run would overwrite and did not write.\n"
            "Move that away, or give another --out."
        )
    adapter = [name for name in served if name not in ("config.json", "model.safetensors")]
    exports: dict[Path, Collection[str]] = {}
    if config.checkpoint.export:
        exports[folder.model] = served
        if config.lora.rank:
            exports[folder.path / "adapter"] = [*adapter, "adapter_config.json", "adapter_model.safetensors"]
        if config.model.mtp_depth:
            exports[folder.path / "mtp"] = ["model.safetensors", "mtp_config.json"]
    if every := config.checkpoint.export_every_epochs:
        for path in folder.path.glob("exports/epoch_*"):
            epoch = path.name.removeprefix("epoch_")
            if epoch.isdecimal() and int(epoch) > epochs_done and int(epoch) % every == 0:
                exports[path] = served
    for path, names in exports.items():
        folder.output(path).check(names)


def begin_run(run: RunSpec, lock: Lock) -> None:
    """Lock the folder, write the config and what is known of the data, and clear what a kill has left."""
    folder, config, record, dataset = run.folder, run.config, run.record, run.data.dataset
    start, damaged = run.setup.start, run.damaged
    try:
        lock.take(create=True)
        if max(folder.steps(), default=0) > max([start.progress.step if start else 0, *damaged]):
            raise InputError(
                f"another run has written to {folder.path} meanwhile.\nRun the same command again."
            )
        _write_config(folder, config)
        mode = mode_for(dataset.files, folder.path)
        mode = PRIVATE if record.tokenizer_edits.get("private_prompt") else mode
        folder.note(
            under_way=True,
            chosen=record.chosen,
            data_mode=mode,
            reader_version=record.reader_version,
            algorithm=type(run.algorithm).__name__,
            reward_model=config.head == "score",
        )
        facts = {k: v for k, v in record.identity.items() if not k.startswith(OF_THE_UPDATES)}
        alike = digest([facts, run.data.labels and run.data.labels.names])
        folder.note(before_training=alike, signs=dict(run.best.signs))
        note_evaluation(folder, config, dataset, start.progress.step + 1 if start else 0)
        _own_log(folder, folder.metrics, start, PUBLIC)
        for name in run.algorithm.logs:
            _own_log(folder, folder.path / name, start, mode)
        if own := run.algorithm.scorer:  # `eval` calls the functions as training does.
            folder.note(reward_turns=own.turns, reward_columns=own.columns)
        for leftover in folder.path.glob("checkpoints/.step_*.draft"):
            folder.delete(leftover)
        for name in ("model", "adapter", "mtp"):
            folder.output(folder.path / name).recover()
        folder.set_aside(damaged)
        for file, kind in () if start else folder.evaluation_files().items():
            if not is_foreign(file, kind):  # They are about an earlier run in this folder.
                file.unlink()
        if folder.noted("base") != (base := {"weights": record.identity.get("weights")}):
            folder.note(base=base)  # This outlasts the checkpoints.
        if folder.noted("identity") != (identity := digest(record.identity)):
            # Without a checkpoint another run may start here, and it inherits nothing from the last one.
            for stale in folder.path.glob(f"{Path(ABNORMAL_RECORD).stem}*.json") if not start else ():
                if not is_foreign(stale, ABNORMAL_RECORD):
                    stale.unlink()
            # A later release may write the same facts otherwise.
            is_same = start and folder.steps() and not differences(start.record.identity, record.identity)
            folder.note(
                identity=identity, rolled_back_over=(is_same and folder.noted("rolled_back_over")) or []
            )
        # The earlier run's data may have been private.
        prompts_mode = PRIVATE if len(dataset.trained_before.table) else mode
        if isinstance(dataset, StreamedDataset):
            (folder.path / trained.FILE).unlink(missing_ok=True)  # It would be another run's.
            write_atomically(folder.path / stream_file.FILE, dataset.as_json(), prompts_mode)
        else:
            trained.save_prompts(folder.path, dataset.trained_prompts, prompts_mode)
        keeps_labels = start and (run.data.labels or config.data.labels == "off")
        if not keeps_labels and not is_foreign(stale := folder.path / labels.FILE):
            stale.unlink(missing_ok=True)
        if run.data.labels:
            labels.save_labels(folder.path, run.data.labels, mode)
        if config.data.eval_fraction:
            held_out_list.write(folder.path, dataset, mode)
    except OSError as error:
        raise InputError(
            f"{folder.path} cannot be written to ({error.strerror}).\nMake room, or give another --out."
        ) from None


def _own_log(folder: RunFolder, log: Path, start: Checkpoint | None, mode: int) -> None:
    """Give the run a log of its own, with the history of the run that it branches from."""
    history = start and start.path.parent.parent / log.name
    if history and history.is_file() and not folder.steps():
        write_atomically(log, history.read_bytes(), mode)
    elif log.is_file() and (log.is_symlink() or log.stat().st_nlink > 1):
        # Only these files are changed in place, and a copy made of links shares them.
        write_atomically(log, log.read_bytes(), mode)
    elif mode == PRIVATE:
        log.touch(mode)
        with suppress(OSError):  # Some file systems have no modes.
            log.chmod(mode)


def _write_config(folder: RunFolder, config: Config) -> None:
    """Write config.yaml and the notes on it. A file there that the user wrote or edited is kept as a copy."""
    text, is_new = to_yaml(config), not folder.noted("run_id")
    if folder.config.exists():
        before, noted = folder.config.read_bytes(), folder.noted("config")
        # Version 0.1 noted no digest.
        if is_new or (noted and noted != digest(before.hex()) and before != text.encode()):
            numbered = (f"config.original.{number}.yaml" for number in itertools.count(2))
            copies = (folder.path / name for name in itertools.chain([_ORIGINAL_CONFIG], numbered))
            free = (c for c in copies if not os.path.lexists(c) or (c.is_file() and c.read_bytes() == before))
            if not (copy := next(free)).exists():
                write_atomically(copy, before)
    earlier = Path(folder.noted("output_dir") or folder.path)
    if is_new:
        folder.note(run_id=uuid.uuid4().hex[:16], exported_step=None, has_manifests=True)
    elif (earlier / "run.json").is_file() and not earlier.samefile(folder.path):
        # A copy is a run of its own, and must not replace the original's metrics in W&B or a table.
        folder.note(run_id=uuid.uuid4().hex[:16])
    write_atomically(folder.config, text)
    folder.note(output_dir=config.output_dir, config=digest(text.encode().hex()))
