"""`chat`: answers to a prompt, in a conversation, or to a file's records."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from hp_base import PRIVATE, InputError, TrainingError, counted, first_line, mode_for, note, printable, say
from hp_data import DataConfig, Message, Origin, Record, ToolCall
from hp_eval import Question, as_messages
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.inference.generator import Generator, open_target
from hp_trainer.inference.predict import predictions, question_for, read_prompts
from hp_trainer.inference.tools import Tools, read_tools

# Each line of answers has the first keys, and may have the others.
_KEYS = {"prompt", "reference", "answer", "messages"}
_OPTIONAL_KEYS = {"finish_reason", "reasoning", "reference_tool_calls", "confidence", "probabilities"}
_MOST_TURNS = 8  # of the model, for one message of the user


def chat(
    app: App,
    name: str,
    prompt: str | None,
    images: list[str],
    data: str | None,
    to: Path | None,
    settings: list[str],
    tools_file: str | None = None,
) -> None:
    """Answer a prompt, a file's records, or a conversation on the terminal."""
    target = open_target(name, settings, app.schema, [data] if data else None)
    if to and not _may_replace(to):
        raise InputError(
            f"--to {to} exists, and is no file of answers as `chat` writes them.\nName another file."
        )
    generator = Generator(target, app)
    tools = read_tools(tools_file, generator.prompt_format) if tools_file else Tools()
    generator.prompt_format.require_tool_support(Record(Origin("."), "messages", tools=tools.schemas))
    if data and to:
        records = _questions(data, to, generator.prompt_format.settings)
        _write_answers(generator, records, target.config, to)
    elif prompt is not None:
        _take_turns(generator, generator.opening(prompt, images), tools, asks_user=False)
    else:
        _converse(generator, images, tools)


def _converse(generator: Generator, images: Sequence[str], tools: Tools) -> None:
    history: list[Message] = []
    _ = generator.sampler  # The model loads before the first prompt.
    if sys.stdin.isatty():
        print("Type a message. An empty line starts a new conversation, and Ctrl-D leaves.")
    while True:
        try:
            if not (line := input("> " if sys.stdin.isatty() else "")).strip():
                history = []
                continue
            history += [Message("user", line)] if history else generator.opening(line, images)
            _take_turns(generator, history, tools, asks_user=True)
        except EOFError:
            return


def _take_turns(generator: Generator, history: list[Message], tools: Tools, *, asks_user: bool) -> None:
    """Add the model's reply to `history`, and go on while its calls get results."""
    for turn in range(1, _MOST_TURNS + 1):
        reply = generator.answer(history, tools.schemas, stream=True)
        calls = tuple(ToolCall(*call) for call in reply.calls)
        history.append(Message("assistant", reply.content, reply.reasoning, calls))
        if not (calls and (tools.toolbox or (tools.schemas and asks_user))):
            return
        if turn == _MOST_TURNS:
            return note(f"the model still calls tools after {turn} turns; its last calls get no result")
        for call in reply.calls:
            label = printable(f"{call.name} returned: ")
            if tools.toolbox:
                result = tools.toolbox.run(call)
                print(label + printable(result), file=sys.stderr, flush=True)
            else:
                result = input(label if sys.stdin.isatty() else "")
            history.append(Message("tool", result, name=call.name))


def _may_replace(to: Path) -> bool:
    """Return whether nothing of the user's is at this path: it is new, empty, a device or earlier answers."""
    if not to.is_file():
        return not to.is_dir()
    try:
        with to.open("rb") as file:
            # A kill may have cut the last line short.
            return all(
                set(json.loads(line)) - _OPTIONAL_KEYS == _KEYS
                if line.endswith(b"\n") or not number
                else line.startswith(b'{"prompt": ')
                for number, line in enumerate(file)
            )
    except (OSError, ValueError, TypeError):
        return False


def _questions(data: str, to: Path, settings: DataConfig) -> list[Record]:
    records = read_prompts([data], settings)
    files = {Path(record.origin.file) for record in records}
    if to.is_file() and any(file.is_file() and to.samefile(file) for file in files):
        raise InputError(f"--to {to} is among the data that is to be answered.\nName a file outside it.")
    return records


def _write_answers(generator: Generator, records: list[Record], config: Config, to: Path) -> None:
    questions = [_question(generator, record) for record in records]
    asked = list(filter(None, questions))
    _ = generator.sampler  # A model that does not load must not cost the earlier answers.
    file = _open(to, mode_for({record.origin.file for record in records}, to))
    try:
        with file, closing(predictions(generator, asked, config, "--max-new-tokens")) as answers:
            for record, question in zip(records, questions, strict=True):
                line = _line(record, next(answers) if question else {})
                print(json.dumps(line, ensure_ascii=False, default=str), file=file, flush=True)
    except OSError as error:
        raise TrainingError(
            f"{to} cannot be written ({error.strerror}).\nMake room, or give another --to."
        ) from None
    say(f"Wrote {counted(len(asked), 'answer')} to {to}.")


def _open(to: Path, mode: int) -> TextIO:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        if to.is_file() and to.stat().st_nlink > 1:  # Its other names keep the earlier answers.
            to.unlink()
        if mode == PRIVATE and to.is_file():
            to.chmod(to.stat().st_mode & mode)
        return open(to, "w", encoding="utf-8", errors="backslashreplace", opener=partial(os.open, mode=mode))
    except OSError as error:
        raise InputError(f"{to} cannot be written ({error.strerror}).\nGive another --to.") from None


def _question(generator: Generator, record: Record) -> Question | None:
    """Return None for a record that cannot be answered, which must not cost the others their answers."""
    try:
        return question_for(generator, record, f"{record.origin} has no answer")
    except InputError as error:
        note(first_line(error))
        return None


def _line(record: Record, answer: Mapping[str, object]) -> dict[str, Any]:
    messages, reference = as_messages(record.prompt), record.answer.for_template() if record.answer else {}
    line = {
        "prompt": messages[-1]["content"],
        "reference": reference.get("content"),
        "answer": None,
        **answer,
    }
    line |= {"reference_tool_calls": reference["tool_calls"]} if "tool_calls" in reference else {}
    return line | {
        "messages": messages
        + ([Message("assistant", record.prefill).for_template()] if record.prefill else [])
    }
