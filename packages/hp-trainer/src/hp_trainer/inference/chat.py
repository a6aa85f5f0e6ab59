"""`chat`: answers to a prompt, in a conversation, or to a file's records."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hp_data import DataConfig, Message, Record, read_records
from hp_mesh import choose_device
from hp_sampling import Completion, Prompt
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, TrainingError, as_input_errors, first_line
from hp_trainer.evaluation.questions import as_messages
from hp_trainer.inference.generator import Generator, complete
from hp_trainer.inference.target import Target
from hp_trainer.runtime.console import counted, note, say

_KEYS = {"prompt", "reference", "answer", "messages"}  # of each line of answers


def chat(
    app: App,
    name: str,
    prompt: str | None,
    images: list[str],
    data: str | None,
    to: Path | None,
    settings: list[str],
) -> None:
    """Answer a prompt, a file's records, or a conversation on the terminal."""
    target = Target.open(name, settings, app.schema)
    if to and not _may_replace(to):
        raise InputError(
            f"--to {to} exists, and is no file of answers as `chat` writes them.\nName another file."
        )
    with as_input_errors():
        generator = Generator(target.model, target.config, choose_device(), app.media)
        if data and to:
            records = _questions(data, to, generator.prompter.settings)
            _answer_all(generator, records, target.config, to)
        elif prompt is not None:
            generator.answer(generator.opening(prompt, images), stream=True)
        else:
            _converse(generator, images)


def _converse(generator: Generator, images: Sequence[str]) -> None:
    history: list[Message] = []
    _ = generator.sampler  # The model loads before the first prompt.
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


def _questions(data: str, to: Path, settings: DataConfig) -> list[Record]:
    records = list(read_records(data, settings, to_learn=False))
    files = {Path(record.origin.file) for record in records}
    if to.is_file() and any(file.is_file() and to.samefile(file) for file in files):
        raise InputError(f"--to {to} is among the data that is to be answered.\nName a file outside it.")
    for record in records:
        if not record.prompt:
            raise InputError(
                f"{record.origin}: the record has no turn to answer.\nGive conversations, not plain text."
            )
    return records


def _answer_all(generator: Generator, records: list[Record], config: Config, to: Path) -> None:
    sampler = generator.sampler  # A model that does not load must not cost the earlier answers.
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        if to.is_file() and to.stat().st_nlink > 1:  # Its other names keep the earlier answers.
            to.unlink()
        file = to.open("w", encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"{to} cannot be written ({error.strerror}).\nGive another --to.") from None
    try:
        with file, tqdm(total=len(records), unit=" records", disable=None) as bar:
            # A kill loses at most so many answers.
            for at in range(0, len(records), size := 4 * config.generation.batch_size):
                some = records[at : at + size]
                prompts = {
                    i: prompt for i, record in enumerate(some) if (prompt := _prompt(generator, record))
                }
                found = complete(sampler, [*prompts.values()], config, on_completion=lambda *_: bar.update())
                answers = dict(zip(prompts, found, strict=True))
                for index, record in enumerate(some):
                    line = json.dumps(_line(record, answers.get(index)), ensure_ascii=False, default=str)
                    print(line, file=file, flush=True)
    except OSError as error:
        raise TrainingError(
            f"{to} cannot be written ({error.strerror}).\nMake room, or give another --to."
        ) from None
    say(f"Wrote {counted(len(records), 'answer')} to {to}.")


def _prompt(generator: Generator, record: Record) -> Prompt | None:
    try:
        return generator.prompter.encode(record, f"{record.origin} has no answer")
    except InputError as error:
        note(first_line(error))
        return None


def _line(record: Record, completion: Completion | None) -> dict[str, Any]:
    messages, reference = as_messages(record.prompt), record.answer.for_template() if record.answer else {}
    line = {"prompt": messages[-1]["content"], "reference": reference.get("content")}
    line["answer"] = completion.text if completion else None
    line |= {"reference_tool_calls": reference["tool_calls"]} if "tool_calls" in reference else {}
    return line | {"messages": messages}
