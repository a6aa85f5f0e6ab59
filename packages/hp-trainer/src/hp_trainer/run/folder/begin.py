"""The first writes to a run's folder, once every check has passed."""

import json
import shutil
import uuid
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from hp_data import Dataset
from hp_trainer.checkpoint.durable import write_atomically
from hp_trainer.checkpoint.identity import digest
from hp_trainer.checkpoint.state import Checkpoint, RunRecord
from hp_trainer.errors import InputError
from hp_trainer.memory.estimate import GB
from hp_trainer.run.folder.files import ABNORMAL_RECORD, RunFolder
from hp_trainer.run.folder.lock import Lock


def check_room(folder: RunFolder, checkpoint: int, export: int, keep: int) -> str | None:
    """Refuse a disk without room for so many bytes, and return a caution if it may fill up later."""
    # What a kill has left half written is about to be removed.
    drafts = (
        file for pattern in (".*.draft/*", "checkpoints/.*.draft/*") for file in folder.path.glob(pattern)
    )
    free = shutil.disk_usage(folder.nearest()).free + sum(file.stat().st_size for file in drafts)
    least, most = checkpoint + export, max(keep + 1 - len(folder.steps()), 1) * checkpoint + export
    has = f"{folder.path} has {free / GB:,.2f} GB free"
    if free < least:
        raise InputError(
            f"{has}, and a checkpoint and the export need {least / GB:,.2f} GB.\n"
            "Make room, give another --out, or train fewer weights with lora.rank=16."
        )
    return f"{has}, and checkpoint.keep={keep} may need {most / GB:,.2f}" if free < most else None


def begin_run(
    folder: RunFolder,
    lock: Lock,
    config_yaml: str,
    record: RunRecord,
    start: Checkpoint | None,
    damaged: Collection[int],
    held_out_from: Dataset | None,
) -> None:
    """Lock the folder, write the config and the list of held-out records, and clear what a kill has left."""
    try:
        lock.take(create=True)
        if max(folder.steps(), default=0) > max([start.progress.step if start else 0, *damaged]):
            raise InputError(
                f"another run has written to {folder.path} meanwhile.\nRun the same command again."
            )
        if not (folder.path / "run.json").exists():
            if folder.config.exists():
                shutil.copyfile(folder.config, folder.path / "config.original.yaml")
            folder.note(run_id=uuid.uuid4().hex[:16], exported_step=None)
        write_atomically(folder.config, config_yaml)
        history = start and RunFolder(start.path.parent.parent).metrics
        if history and history.is_file() and not folder.steps():
            shutil.copyfile(history, folder.metrics)
        for leftover in folder.path.glob("checkpoints/.*.draft"):
            shutil.rmtree(leftover)
        folder.set_aside(damaged)
        if folder.noted("identity") != (identity := digest(record.identity)):
            # Without a checkpoint another run may start here, and it inherits nothing from the last one.
            for stale in folder.path.glob(f"{Path(ABNORMAL_RECORD).stem}*.json") if not start else ():
                stale.unlink()
            folder.note(identity=identity, rolled_back_over=[])
        if held_out_from:
            origin, records = held_out_from.corpus.origin, held_out_from.eval_records.tolist()
            lines = (json.dumps({"record": record, **asdict(origin(record))}) + "\n" for record in records)
            write_atomically(folder.path / "held_out.jsonl", "".join(lines))
    except OSError as error:
        raise InputError(
            f"{folder.path} cannot be written to ({error.strerror}).\nMake room, or give another --out."
        ) from None
