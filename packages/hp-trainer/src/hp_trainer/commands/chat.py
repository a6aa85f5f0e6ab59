"""`chat`: a trained model's greedy answers, through plain transformers."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoTokenizer, GenerationConfig, TextStreamer
from transformers.utils import logging

from hp_data import (
    DataConfig,
    MediaReader,
    Message,
    Origin,
    Record,
    RecordError,
    as_parts,
    place_media,
    read_records,
)
from hp_mesh import Device, choose_device
from hp_models import Family, ModelSource, auto_class
from hp_trainer.app import App
from hp_trainer.config.reading import parse_override, read_saved, validate
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, as_input_errors
from hp_trainer.inputs import open_media
from hp_trainer.output import note
from hp_trainer.run_folder import RunFolder


class Responder:
    """A model, prompted the way `config` trained it."""

    def __init__(
        self, name: str, config: Config, device: Device, app: App | None, max_new_tokens: int
    ) -> None:
        self._config, self._device, self._max_new_tokens = config, device.torch, max_new_tokens
        adapter = (
            Path(name).expanduser() if Path(name, "adapter_config.json").expanduser().is_file() else None
        )
        base, revision = _base_of(adapter) if adapter else (name, None)
        source = ModelSource(base, revision=revision, trust_remote_code=config.model.trust_remote_code)
        self.media = open_media(config, source, app)
        self._tokenizer, self._positions = source.tokenizer, Family.of(source.config).max_positions
        logging.disable_progress_bar()
        self._model: Any = auto_class(source.config).from_pretrained(
            source.weight_files[0].parent,
            dtype="auto" if device.torch.type != "cpu" else torch.float32,
            trust_remote_code=source.trust_remote_code,
        )
        if adapter:
            self._put_on(adapter, source.trust_remote_code)
        self._model.to(device.torch)

    def _put_on(self, adapter: Path, trust_remote_code: bool) -> None:
        from peft import PeftModel

        if (adapter / "tokenizer_config.json").is_file():
            own, self._tokenizer = (
                self._tokenizer,
                AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code),
            )
            self._tokenizer.chat_template = self._tokenizer.chat_template or own.chat_template
        if (adapter / "generation_config.json").is_file():
            self._model.generation_config = GenerationConfig.from_pretrained(adapter)
        if len(self._tokenizer) > len(self._model.get_input_embeddings().weight):
            self._model.resize_token_embeddings(len(self._tokenizer), mean_resizing=False)
        self._model = PeftModel.from_pretrained(self._model, adapter)

    def _with_media(
        self, media: MediaReader, text: str, turns: Sequence[Message], origin: Origin | None
    ) -> Any:
        described = [media.describe(medium, origin or Origin(".")) for turn in turns for medium in turn.media]
        expansions = iter(expansion for expansion, _ in described)
        text = re.sub(
            "|".join(map(re.escape, media.placeholders.values())), lambda m: next(expansions, m[0]), text
        )
        ids = self._tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"][0]
        return media.model_inputs(ids, [attachment for _, attachment in described])

    def opening(self, prompt: str, images: Sequence[str] = ()) -> list[Message]:
        system = [Message("system", self._config.data.system)] if self._config.data.system else []
        if images and not self.media:
            raise InputError("--image needs a vision-language model.\nUse hp-vlm-sft chat.")
        turns = [*system, Message("user", prompt)]
        return (
            place_media(turns, {"image": [str(Path(image).absolute()) for image in images], "video": []})
            if self.media
            else turns
        )

    def answer(
        self,
        turns: Sequence[Message],
        *,
        tools: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        origin: Origin | None = None,
        stream: bool = False,
    ) -> str:
        chat, template = [turn.for_template() for turn in turns], self._tokenizer.chat_template
        options = {**self._config.model.chat_template_kwargs, **(kwargs or {})}
        options |= {"tools": list(tools) or None, "add_generation_prompt": True}
        encoded: Any
        if self.media:
            encoded = self._with_media(
                self.media, self.media.render(chat, template, **options), turns, origin
            )
        elif template:
            encoded = self._tokenizer.apply_chat_template(chat, return_tensors="pt", **options)
        else:
            # A base model goes on with the text.
            encoded = self._tokenizer(turns[-1].content, return_tensors="pt")
        pixels = {
            key: value.to(self._device) for key, value in encoded.items() if self.media and key != "input_ids"
        }
        ids = encoded["input_ids"].to(self._device)
        room = self._positions - ids.shape[1] if self._positions else self._max_new_tokens
        if room < 1 or not ids.numel():
            raise InputError(
                f"the prompt has {ids.shape[1]} tokens, of {self._positions} positions.\nGive another."
            )
        stops = self._model.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else list(stops or ())
        new = self._model.generate(
            **pixels,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(room, self._max_new_tokens),
            do_sample=False,
            use_cache=True,
            pad_token_id=next(iter(stops), 0),
            streamer=TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
            if stream
            else None,
        )[0, ids.shape[1] :].tolist()
        # Other special tokens may be part of the answer, as around a tool call.
        return str(self._tokenizer.decode(new[:-1] if new[-1] in stops else new))


def _base_of(adapter: Path) -> tuple[str, str | None]:
    file = adapter / "adapter_config.json"
    try:
        settings = json.loads(file.read_text(encoding="utf-8"))
        return os.fspath(settings["base_model_name_or_path"]), settings.get("revision")
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} names no base model.\nSet base_model_name_or_path in it.") from None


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
    folder, content = RunFolder(Path(name)), {"model": {"name_or_path": name}, "data": {"source": "-"}}
    if folder.config.is_file() and not (folder.path / "config.json").is_file():
        if not folder.model.is_dir():
            raise InputError(
                f"{name} has no exported model yet.\nFinish the run, or use `export` and chat with that."
            )
        name, content = str(folder.model), read_saved(folder.config)
    config = validate(content, map(parse_override, settings))
    with as_input_errors():
        responder = Responder(name, config, choose_device(), app, max_new_tokens)
        if data and to:
            _answer_all(responder, _questions(data, to, config, responder.media), to)
        elif prompt is not None:
            responder.answer(responder.opening(prompt, images), stream=True)
        else:
            _converse(responder, images)


def _converse(responder: Responder, images: Sequence[str]) -> None:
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
        history += [Message("user", line)] if history else responder.opening(line, images)
        history.append(Message("assistant", responder.answer(history, stream=True)))


def _questions(data: str, to: Path, config: Config, media: MediaReader | None) -> list[Record]:
    if to.is_dir() or to.resolve() == Path(data).resolve():
        raise InputError(f"--to {to} is a folder, or the data itself.\nName another file.")
    columns = config.data.columns.model_dump(exclude_none=True)
    records = list(
        read_records(
            data,
            DataConfig(
                columns=columns, system=config.data.system, on_error=config.data.on_error, media=media
            ),
        )
    )
    for record in records:
        if not _prompt(record):
            raise InputError(
                f"{record.origin}: the record has no turn to answer.\nGive conversations, not plain text."
            )
    return records


def _prompt(record: Record) -> Sequence[Message]:
    """All before the last turn if that is the assistant's, else all."""
    turns = record.messages
    return turns[:-1] if turns and turns[-1].role == "assistant" else turns


def _tagged(content: str) -> str:
    return "".join(part.get("text", f"<{part['type']}>") for part in as_parts(content))


def _answer_all(responder: Responder, records: list[Record], to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        file = to.open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"{to} cannot be written ({error.strerror}).\nGive another --to.") from None
    with file:
        for record in tqdm(records, unit=" records", disable=None):
            turns = _prompt(record)
            messages = [turn.for_template() | {"content": _tagged(turn.content)} for turn in turns]
            reference = next(iter(record.chat()[len(messages) :]), {})
            try:
                answer = responder.answer(
                    turns, origin=record.origin, tools=record.tools, kwargs=record.template_kwargs
                )
            except (InputError, RecordError) as error:
                note(f"{record.origin} has no answer: {str(error).splitlines()[0]}")
                answer = None
            line = {
                "prompt": messages[-1]["content"],
                "reference": reference.get("content"),
                "answer": answer,
            }
            line |= {"reference_tool_calls": reference["tool_calls"]} if "tool_calls" in reference else {}
            print(
                json.dumps(line | {"messages": messages}, ensure_ascii=False, default=str),
                file=file,
                flush=True,
            )
    print(f"{len(records)} answers are in {to}.")
