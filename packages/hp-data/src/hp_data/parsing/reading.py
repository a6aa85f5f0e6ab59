"""Reads a source's rows and records, without tokenizing them."""

import glob
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Literal

from hp_data.config import DataConfig
from hp_data.errors import DataError, RecordError, UnreadMedia, bad_record, listed, setting
from hp_data.parsing.preference_parser import PreferenceParser
from hp_data.parsing.prompt_parser import PromptParser
from hp_data.parsing.shapes import RecordParser
from hp_data.parsing.unknown import UnknownShape
from hp_data.schema import Origin, Record
from hp_data.sources.files import DOCUMENT_SUFFIXES, suffix_of
from hp_data.sources.locate import LocatedSource, Part, locate
from hp_data.sources.rows import ReadOptions, Row
from hp_data.sources.selection import Selection

_FILES_IN_A_HINT = 6
_ROWS_TRIED = 100


def parser_for(config: DataConfig, *, prefer_token_ids: bool = False, to_learn: bool = True) -> RecordParser:
    """Return the parser of the records that `config.learn_from` asks for."""
    kinds: dict[str, type[RecordParser]] = {"answers": RecordParser, "prompts": PromptParser}
    kind = kinds.get(config.learn_from, PreferenceParser)
    return kind(config, prefer_token_ids=prefer_token_ids, to_learn=to_learn)


def read_records(
    address: str | LocatedSource, config: DataConfig | None = None, *, to_learn: bool = True
) -> Iterator[Record]:
    """Yield a source's records in order. A bad one raises DataError, unless `on_error` is `skip`.

    So does a column that may hold content or a verdict and is not used. For records that are only to be
    answered, `to_learn=False` lists such a column in `unused_columns` instead.
    """
    config = config or DataConfig()
    parser = parser_for(config, to_learn=to_learn)
    with locate(address, evaluation=True, old_rules=config.old_rules) as found:
        refuse_stray_text(found, config)
        for _, part_origin, row in source_rows(found, config):
            origin = row.place_in(part_origin)
            try:
                yield parser.parse(row.value, origin, row.noted)
            except RecordError as error:
                if config.on_error != "skip":
                    raise bad_record(origin, str(error)) from None


def holds_media(address: str | LocatedSource, config: DataConfig, *, evaluation: bool = False) -> bool:
    """Return whether any record of a source has images or video. Its faults are left to the real reading."""
    parser = parser_for(replace(config, media=None), to_learn=False)
    with suppress(DataError), locate(address, evaluation=evaluation, old_rules=config.old_rules) as found:
        for _, part_origin, row in source_rows(found, config):
            try:
                parser.parse(row.value, row.place_in(part_origin), row.noted)
            except UnreadMedia:
                return True
            except DataError:
                continue
    return False


def preference_kind(address: str | LocatedSource, config: DataConfig) -> Literal["pairs", "labels"] | None:
    """Return whether a source begins with preference pairs or with labelled answers, if with either.

    Pairs count even if they are broken, so that reading them names the fault. A source without records, or
    with another fault that hides its kind, raises DataError.
    """
    labels = replace(config, learn_from="labels", train_on="assistant")
    any_kind, with_media = (PreferenceParser(labels, to_learn=False, takes_media=on) for on in (False, True))
    pairs = PreferenceParser(replace(config, learn_from="pairs", train_on="assistant"))
    has_rows, has_sides, faults = False, False, []
    with locate(address, evaluation=False, old_rules=config.old_rules) as found:
        for _, part_origin, row in islice(source_rows(found, config), _ROWS_TRIED):
            origin = row.place_in(part_origin)
            has_rows, has_sides = True, has_sides or pairs.has_sides(row.value)
            try:
                try:
                    record = any_kind.parse(row.value, origin, row.noted)
                except UnreadMedia:
                    record = with_media.parse(row.value, origin, row.noted)
                if record.label is not None:
                    return "pairs" if record.rejected else "labels"
            except UnknownShape:
                continue
            except RecordError as error:
                faults.append(bad_record(origin, str(error)))
                if config.on_error != "skip":
                    break
    if not has_rows:
        raise DataError(f"{found.name} holds no records.\nAdd some, or name another source.")
    if faults and not has_sides:
        raise faults[0]
    return "pairs" if has_sides else None


def records_at(
    address: str | LocatedSource, config: DataConfig, wanted: Collection[int], *, evaluation: bool
) -> list[Record]:
    """Return the records at these indices of a source that has been tokenized, to be answered."""
    parser = parser_for(config, to_learn=False)
    with locate(address, evaluation=evaluation, old_rules=config.old_rules) as found:
        rows = enumerate(islice(source_rows(found, config), max(wanted) + 1))
        return [
            parser.parse(row.value, row.place_in(origin), row.noted)
            for index, (_, origin, row) in rows
            if index in wanted
        ]


def source_rows(found: LocatedSource, config: DataConfig) -> Iterator[tuple[int, Origin, Row]]:
    """Yield the rows in the source's slice, up to `max_records`, each with its part's index and origin."""
    options, is_blank = read_options(config, evaluation=found.evaluation), blank_test(config)
    origins = [part.origin for part in found.parts]

    def rows() -> Iterator[tuple[int, Origin, Row]]:
        every = ((at, origins[at], row) for at, part in enumerate(found.parts) for row in part.rows(options))
        return (one for one in every if not is_blank(one[2].value))

    selection = found.selection or Selection()
    wanted = selection.rows(lambda: sum(1 for _ in rows()))
    chosen: Iterator[tuple[int, Origin, Row]] = islice(rows(), wanted.start, wanted.stop)
    if selection.sample:
        draws = selection.draws(found.name, sum(1 for _ in islice(rows(), wanted.start, wanted.stop)))
        chosen = chain.from_iterable(map(repeat, chosen, draws))
    return islice(chosen, config.max_records)


def blank_test(config: DataConfig) -> Callable[[object], bool]:
    """Return a function that says whether a row is no record, and is passed over in silence."""
    if config.columns.keys() != {"user", "assistant"} or config.reader_version < 3:
        return lambda row: False
    return partial(_is_blank, columns=[str(name).strip().lower() for name in config.columns.values()])


def _is_blank(row: object, columns: Collection[str]) -> bool:
    """Return whether a row has these columns and nothing in them, as a spreadsheet's row of totals has."""
    cells = {str(name).strip().lower(): cell for name, cell in row.items()} if isinstance(row, dict) else {}
    return all(name in cells and (cells[name] is None or not str(cells[name]).strip()) for name in columns)


def refuse_stray_text(found: LocatedSource, config: DataConfig) -> None:
    """Raise if a folder holds conversations beside text files, which may be data or just lie there."""
    texts = [part for part in found.parts if suffix_of(part.origin.file) in DOCUMENT_SUFFIXES]
    if not found.is_folder or not texts or len(texts) == len(found.parts):
        return
    parser, options = parser_for(config, to_learn=False), read_options(config, evaluation=found.evaluation)

    def holds_text(part: Part) -> bool:
        row = next(part.rows(options), None)
        with suppress(RecordError):
            return row is None or parser.parse(row.value, part.origin).text is not None
        return bool(row and isinstance(row.value, dict) and list(row.value) == ["text"])

    stray = [part.origin.file for part in texts if next(part.rows(options), None) and holds_text(part)]
    others = [part for part in found.parts if part.origin.file not in set(stray)]
    if not stray or all(map(holds_text, others)):
        return
    raise DataError(
        f"{found.name} holds conversations, and also text files that may not be data: "
        f"{listed(Path(name).name for name in stray)}.\n"
        f"{_without_text(found, [part.origin.file for part in others])}\n"
        "To train on both, list the text as a second source."
    )


def _without_text(found: LocatedSource, wanted: list[str]) -> str:
    """Return advice that reads just these files. A glob must not bring back a split that was left out."""
    key = "eval_source" if found.evaluation else "source"
    for start in ("*", "**/*", "train*"):
        pattern = str(Path(glob.escape(found.name), start + Path(wanted[0]).suffix))
        if set(glob.glob(pattern, recursive=True)) == set(wanted):  # noqa: PTH207
            return f"To read the conversations alone, set {setting(key, pattern)}"
    if len(wanted) <= _FILES_IN_A_HINT and Path(found.name).is_dir():
        return f"To read the conversations alone, set {setting(key, wanted)}"
    return "To read the conversations alone, move the text files away."


def read_options(config: DataConfig, *, evaluation: bool) -> ReadOptions:
    parser = RecordParser(config, to_learn=False)
    return ReadOptions(
        known_columns=parser.known_columns,
        shared_columns=parser.shared_columns,
        ignored_columns=parser.ignored_columns,
        encoding=config.encoding,
        sheet=config.sheet,
        text_unit=config.text_unit,
        evaluation=evaluation,
        old_rules=config.old_rules,
    )
