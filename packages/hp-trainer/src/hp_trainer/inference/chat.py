"""`chat`: answers to a prompt, in a conversation, or to a file's records."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hp_data import (
    DataConfig,
    MediaReader,
    Message,
    Record,
    RecordError,
    as_parts,
    read_records,
)
from hp_mesh import choose_device
from hp_trainer.app import App
from hp_trainer.config.reading import NO_SOURCE, parse_override, read_saved, validate
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, TrainingError, as_input_errors, first_line
from hp_trainer.inference.generator import Generator
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.runtime.console import note, say

_KEYS = {"prompt", "reference", "answer", "messages"}  # of each line of answers


def chat(
    app: App,
    name: str,
    prompt: str | None,
    images: list[str],
    data: str | None,
    to: Path | None,
    settings: list[str],
    max_new_tokens: int,
) -> None:
    """Answer a prompt, a file's records, or a conversation on the terminal."""
    if stray := next((setting for setting in settings if "=" not in setting), None):
        raise InputError(f"{stray!r} is not KEY=VALUE.\nPut a message after --prompt.")
    folder, content = RunFolder(Path(name)), {"model": {"name_or_path": name}, "data": {"source": NO_SOURCE}}
    # A run may have been written into the folder of the model that it began with.
    is_run = (folder.path / "run.json").is_file() or not (folder.path / "config.json").is_file()
    if is_run and folder.config.is_file():
        if not (folder.model / "config.json").is_file():
            raise InputError(
                f"{name} has no exported model yet.\nFinish the run, or use `export` and chat with that."
            )
        name, content = str(folder.model), read_saved(folder.config, app.schema)
    config = validate(content, [parse_override(setting, app.schema) for setting in settings], app.schema)
    if to and not _may_replace(to):
        raise InputError(
            f"--to {to} exists, and is no file of answers as `chat` writes them.\nName another file."
        )
    with as_input_errors():
        generator = Generator(name, config, choose_device(), app, max_new_tokens)
        if data and to:
            _answer_all(generator, _questions(data, to, config, generator.media), to)
        elif prompt is not None:
            generator.answer(generator.opening(prompt, images), stream=True)
        else:
            _converse(generator, images)


def _converse(generator: Generator, images: Sequence[str]) -> None:
    history: list[Message] = []
    if sys.stdin.isatty():
        print("Type a message. An empty line starts a new conversation, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            history = []
            continue
        history += [Message("user", line)] if history else generator.opening(line, images)
        history.append(Message("assistant", generator.answer(history, stream=True)))


def _may_replace(to: Path) -> bool:
    """Return whether nothing of the user's is at this path: it is new, empty, a device or earlier answers."""
    if not to.is_file():
        return not to.is_dir()
    try:
        with to.open("rb") as file:
            # A kill may have cut the last line short.
            return all(
                set(json.loads(line)) - {"reference_tool_calls"} == _KEYS
                if line.endswith(b"\n") or not number
                else line.startswith(b'{"prompt": ')
                for number, line in enumerate(file)
            )
    except (OSError, ValueError, TypeError):
        return False


def _questions(data: str, to: Path, config: Config, media: MediaReader | None) -> list[Record]:
    records = list(read_records(data, DataConfig(media=media, **config.data.about_reading), to_learn=False))
    files = {Path(record.origin.file) for record in records}
    if to.is_file() and any(file.is_file() and to.samefile(file) for file in files):
        raise InputError(f"--to {to} is among the data that is to be answered.\nName a file outside it.")
    for record in records:
        if not _prompt(record):
            raise InputError(
                f"{record.origin}: the record has no turn to answer.\nGive conversations, not plain text."
            )
    return records


def _prompt(record: Record) -> Sequence[Message]:
    """Return a record's turns, without the last one if that is the assistant's."""
    turns = record.messages
    return turns[:-1] if turns and turns[-1].role == "assistant" else turns


def _tagged(content: str) -> str:
    return "".join(part.get("text", f"<{part['type']}>") for part in as_parts(content))


def _answer_all(generator: Generator, records: list[Record], to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        if to.is_file() and to.stat().st_nlink > 1:  # Its other names keep the earlier answers.
            to.unlink()
        file = to.open("w", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"{to} cannot be written ({error.strerror}).\nGive another --to.") from None
    try:
        with file:
            for record in tqdm(records, unit=" records", disable=None):
                line = json.dumps(_answered(generator, record), ensure_ascii=False, default=str)
                print(line, file=file, flush=True)
    except OSError as error:
        raise TrainingError(
            f"{to} cannot be written ({error.strerror}).\nMake room, or give another --to."
        ) from None
    say(f"{len(records)} answers are in {to}.")


def _answered(generator: Generator, record: Record) -> dict[str, Any]:
    turns = _prompt(record)
    messages = [turn.for_template() | {"content": _tagged(turn.content)} for turn in turns]
    reference = next(iter(record.chat()[len(messages) :]), {})
    try:
        answer = generator.answer(
            turns, origin=record.origin, tools=record.tools, kwargs=record.template_kwargs
        )
    except (InputError, RecordError) as error:
        note(f"{record.origin} has no answer: {first_line(error)}")
        answer = None
    line = {"prompt": messages[-1]["content"], "reference": reference.get("content"), "answer": answer}
    line |= {"reference_tool_calls": reference["tool_calls"]} if "tool_calls" in reference else {}
    return line | {"messages": messages}
