"""Which records `eval` scores: a file's or those that a run held out, without the ones that it trained on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, zip_longest
from pathlib import Path

from hp_base import PRIVATE, InputError, TrainingError, mode_for, private_cache
from hp_data import (
    DataConfig,
    PromptSet,
    Record,
    RecordError,
    SavedStream,
    digests_of,
    read_records,
    records_at,
)
from hp_trainer.app import App
from hp_trainer.data import held_out_list, stream_file
from hp_trainer.data.sources import sources_of
from hp_trainer.data.trained import OLD_RULES, old_dataset, run_of, trained_prompts
from hp_trainer.folder.files import RunFolder
from hp_trainer.inference.target import Target


@dataclass(frozen=True)
class Selection:
    """The records to score, each once."""

    records: list[Record]
    trained_on: int  # the records whose prompt training saw, which are left out unless there are no others
    held_out: bool | None  # False if all were trained on, and None if the model's training is unknown
    was_trained: Callable[[Record], bool]
    copies: int = 0  # the records that are left out for repeating an earlier one


def records_to_score(target: Target, data: list[str] | None, settings: DataConfig, app: App) -> Selection:
    """Select up to `eval.max_records` records from `data`, or else from the run's evaluation data."""
    config, run = target.config, target.run
    if run and not data:
        settings = replace(settings, reader_version=run.noted("reader_version") or OLD_RULES)
    is_own = not data and "data.eval_source" not in target.asked
    stream = stream_file.read(run.path) if run and config.data.streaming and is_own else None
    if addresses := data or [source.address for source in sources_of(config.data.eval_source)]:
        each: Iterable[Iterable[Record]] = [
            read_records(address, settings, to_learn=False) for address in addresses
        ]
    elif run and config.data.eval_fraction:
        each = _held_out_by(run, target, settings, app, stream)
    elif stream and config.eval.in_training:
        each = [read_records(head.located, settings, to_learn=False) for head in stream.heads]
    elif run and config.eval.in_training:  # It was trained on the whole file, and is scored on recall.
        each = [read_records(one.address, settings, to_learn=False) for one in sources_of(config.data.source)]
    else:
        cause = "the run held no records out" if run else f"{target.model} is no run"
        raise InputError(
            f"{cause}, so there is nothing to score.\nGive records that it never saw with --data."
        )
    trained = (
        stream.unseen
        if stream
        else trained_prompts(
            run.path if run else run_of(target.model), app, config, own=bool(run) and not data
        )
    )
    # The sources take turns, so that each has some records under a limit.
    records = filter(None, chain.from_iterable(zip_longest(*each)))
    return _select(records, trained, settings, config.eval.max_records)


def _select(
    records: Iterator[Record], trained: PromptSet | None, settings: DataConfig, most: int | None
) -> Selection:
    was_trained = partial((trained or PromptSet()).saw, config=settings)
    unseen, seen, counts = dict[int, Record](), dict[int, Record](), {True: 0, False: 0}
    for record in records:
        if record.label is False:  # A bad answer is no reference.
            continue
        counts[is_seen := was_trained(record)] += 1
        if len(kept := seen if is_seen else unseen) != most:
            # Pairs that differ only in their rejected answers ask a language model one question.
            asked = replace(record, rejected=None) if settings.scored_before is None else record
            kept.setdefault(digests_of(asked, settings).copy, record)
        if len(unseen) == most:
            break
    if seen and not unseen:
        return Selection(list(seen.values()), counts[True], False, was_trained)
    held_out = True if trained else None
    return Selection(list(unseen.values()), counts[True], held_out, was_trained, counts[False] - len(unseen))


def _held_out_by(
    run: RunFolder, target: Target, settings: DataConfig, app: App, stream: SavedStream | None
) -> list[list[Record]]:
    """Read each source's listed records, and refuse if any is not what it was."""
    lines = held_out_list.read(run.path)
    if lines and "digest" not in lines[0]:
        dataset = old_dataset(run.path, app, target.config, own=True)
        lines = held_out_list.lines_of(dataset) if dataset else []
    each, digests = [], []
    addresses = [source.address for source in sources_of(target.config.data.source)]
    for number, address in enumerate(addresses):
        place = stream.heads[number].located if stream else address
        if wanted := {line.get("index", 0) for line in lines if line.get("source") == number}:
            with suppress(RecordError):  # It is another record, then.
                each.append(records_at(place, settings, wanted, evaluation=False))
                digests += [f"{digests_of(record, settings).content:016x}" for record in each[-1]]
    if not lines or digests != [line.get("digest") for line in lines]:
        raise InputError(
            f"the data no longer gives the records in {run.path / held_out_list.FILE}, so these may have "
            "been trained on.\nRestore the run's data and keys, or give other records with --data."
        )
    return each


def new_file(target: Target, selection: Selection) -> tuple[Path, int]:
    """Reserve a name for the answers, in the run's folder or else in hp's cache. Also return their mode."""
    if run := target.run:
        mode = run.data_mode & mode_for({record.origin.file for record in selection.records}, run.path)
        with suppress(OSError):
            return _reserve(run.scores.parent, mode), mode
    try:
        return _reserve(private_cache("answers"), PRIVATE), PRIVATE
    except OSError as error:
        raise TrainingError(
            f"{error.filename} cannot be written ({error.strerror}).\nSet HP_CACHE to a folder with room."
        ) from None


def _reserve(folder: Path, mode: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for file in (folder / f"answers_{number}.jsonl" for number in count(1)):
        if not any(folder.glob(f"{file.stem}.*")):
            with suppress(FileExistsError):  # Another `eval` took it.
                file.touch(mode, exist_ok=False)
                break
    return file.absolute()
