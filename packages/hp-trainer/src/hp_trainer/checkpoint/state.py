"""A checkpoint's state.json: all that it holds beside tensors."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hp_base import PRIVATE, PUBLIC, InputError, write_atomically
from hp_trainer.checkpoint.migrations import upgraded

FORMAT_VERSION = 1  # of a run folder's other files
# Version 2 has more keys, and may have an index for each rank. Earlier releases would take either for damage.
CHECKPOINT_VERSION = 2


@dataclass(frozen=True)
class RunRecord:
    """What stays the same through a run."""

    identity: dict[str, Any]  # what decides the result
    today: str  # for templates that print the date
    model: str  # as it was asked for
    revision: str | None
    pinned_sources: dict[str, str]
    tokenizer_edits: dict[str, Any]
    resumed_from: str | None = None  # a checkpoint outside the run's folder
    untrained_tokens: list[int] = field(default_factory=list)  # whose rows LoRA trains
    tokenizer: dict[str, str] = field(default_factory=dict)  # digests of what `export` copies from the source
    reader_version: int = 1  # hp-data's, with which the run reads its data to the end
    chosen: dict[str, Any] | None = None  # the keys that hp chose; None if its release chose none


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0
    records: int = 0  # the cursor into the order
    tokens: int = 0
    best_eval_loss: float | None = None  # the best value of `checkpoint.best_metric`, whichever that is
    planned_steps: int = 0  # the run's length as it then stood
    skipped: int = 0  # steps without an update
    skipped_in_a_row: int = 0
    spikes_in_a_row: int = 0
    evaluations_since_best: int = 0
    best_of: str = ""  # a digest of how that value was measured; empty for the loss under export=best
    lowest_loss: float | None = None  # of the evaluations, for `training.stop_early`
    stream: dict[str, Any] | None = None  # a streamed run's `hp_data.Position`


@dataclass(frozen=True)
class Counters:
    """A Trainer's counts of what it has done."""

    steps: int = 0  # with those whose gradients were dropped; it seeds dropout and sampling
    updates: int = 0
    loss_scale: float = 1.0  # other than 1 only in fp16


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, and the content of its state.json."""

    path: Path
    record: RunRecord
    progress: Progress
    trained: list[str]  # the parameters' names
    counters: Counters
    algorithm: dict[str, Any] = field(default_factory=dict)  # from `Algorithm.state_dict`
    standalone: bool = False  # `Trainer.save` wrote it, so it has no place in a run's data
    dithered: list[str] = field(default_factory=list)  # the parameters that hold `hp_models.dither`'s offsets

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state = read_versioned(path / "state.json", CHECKPOINT_VERSION)
        try:
            state = upgraded(state)
            record, progress = RunRecord(**state["run"]), Progress(**state["progress"])
            optional = {key: state[key] for key in ("algorithm", "standalone", "dithered") if key in state}
            return cls(path, record, progress, state["trained"], Counters(**state["counters"]), **optional)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path / 'state.json'} is damaged ({error}).\nMove that checkpoint away."
            ) from None

    def write_state(self, folder: Path) -> None:
        state = asdict(self)
        del state["path"]
        mode = PRIVATE if self.record.tokenizer_edits.get("private_prompt") else PUBLIC
        write_versioned(folder / "state.json", {"run": state.pop("record")} | state, mode, CHECKPOINT_VERSION)


def refuse_newer_format(checkpoint: Path) -> None:
    """Call this before the checksums are read, since a later format may keep them otherwise."""
    try:
        newer = json.loads((checkpoint / "state.json").read_bytes())["format_version"] > CHECKPOINT_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return
    if newer:
        read_versioned(checkpoint / "state.json", CHECKPOINT_VERSION)


def write_versioned(
    file: Path, content: dict[str, Any], mode: int = 0o666, version: int = FORMAT_VERSION
) -> None:
    write_atomically(file, json.dumps({"format_version": version, **content}, indent=1) + "\n", mode)


def read_versioned(file: Path, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    """Read a JSON file of hp's, and refuse one whose format version is not from 1 to `newest`."""
    try:
        content = dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read ({error}).\nRestore it, or move its folder away.") from None
    if content.get("format_version") not in range(1, newest + 1):
        raise InputError(
            f"{file} has format version {content.get('format_version')}, and this hp reads "
            f"up to {newest}.\nUpgrade hp."
        )
    return content
