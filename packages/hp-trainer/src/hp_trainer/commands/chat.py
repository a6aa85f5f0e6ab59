"""`chat`: a trained model's greedy answers, through plain transformers."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TextStreamer
from transformers.utils import logging

from hp_data import DataConfig, Record, read_records
from hp_mesh import Device, choose_device
from hp_models import Family, ModelSource
from hp_trainer.config.reading import parse_override, read_file, validate
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError, as_input_errors
from hp_trainer.output import note
from hp_trainer.run_folder import RunFolder

Chat = list[dict[str, Any]]


class Responder:
    """A model, prompted the way `config` trained it."""

    def __init__(self, name: str, config: Config, device: Device, max_new_tokens: int) -> None:
        self._config, self._device, self._max_new_tokens = config, device.torch, max_new_tokens
        adapter = (
            Path(name).expanduser() if Path(name, "adapter_config.json").expanduser().is_file() else None
        )
        base, revision = _base_of(adapter) if adapter else (name, None)
        source = ModelSource(base, revision=revision, trust_remote_code=config.model.trust_remote_code)
        self._tokenizer, self._positions = source.tokenizer, Family.of(source.config).max_positions
        logging.disable_progress_bar()
        self._model: Any = AutoModelForCausalLM.from_pretrained(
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
            self._tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code)
        if (adapter / "generation_config.json").is_file():
            self._model.generation_config = GenerationConfig.from_pretrained(adapter)
        if len(self._tokenizer) > len(self._model.get_input_embeddings().weight):
            self._model.resize_token_embeddings(len(self._tokenizer), mean_resizing=False)
        self._model = PeftModel.from_pretrained(self._model, adapter)

    def opening(self, prompt: str) -> Chat:
        system = [{"role": "system", "content": self._config.data.system}] if self._config.data.system else []
        return [*system, {"role": "user", "content": prompt}]

    def answer(
        self,
        chat: Chat,
        *,
        tools: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
    ) -> str:
        if self._tokenizer.chat_template:
            variables = {**self._config.model.chat_template_kwargs, **(kwargs or {})}
            encoded: Any = self._tokenizer.apply_chat_template(
                chat, tools=list(tools) or None, add_generation_prompt=True, return_tensors="pt", **variables
            )
        else:
            # A base model goes on with the text.
            encoded = self._tokenizer(chat[-1]["content"], return_tensors="pt")
        ids = encoded["input_ids"].to(self._device)
        room = self._positions - ids.shape[1] if self._positions else self._max_new_tokens
        if room < 1 or not ids.numel():
            raise InputError(
                f"the prompt has {ids.shape[1]} tokens, of {self._positions} positions.\nGive another."
            )
        stops = self._model.generation_config.eos_token_id
        stops = [stops] if isinstance(stops, int) else list(stops or ())
        new = self._model.generate(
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
    name: str, prompt: str | None, data: str | None, to: Path | None, settings: list[str], max_new_tokens: int
) -> None:
    folder, content = RunFolder(Path(name)), {"model": {"name_or_path": name}, "data": {"source": "-"}}
    if folder.config.is_file() and not (folder.path / "config.json").is_file():
        if not folder.model.is_dir():
            raise InputError(
                f"{name} has no exported model yet.\nFinish the run, or use `export` and chat with that."
            )
        name, content = str(folder.model), read_file(folder.config)
    config = validate(content, map(parse_override, settings))
    with as_input_errors():
        records = _questions(data, to, config) if data and to else []
        responder = Responder(name, config, choose_device(), max_new_tokens)
    if to is not None:
        _answer_all(responder, records, to)
    elif prompt is not None:
        responder.answer(responder.opening(prompt), stream=True)
    else:
        _converse(responder)


def _converse(responder: Responder) -> None:
    history: Chat = []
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
        history += [{"role": "user", "content": line}] if history else responder.opening(line)
        history.append({"role": "assistant", "content": responder.answer(history, stream=True)})


def _questions(data: str, to: Path, config: Config) -> list[Record]:
    if to.is_dir() or to.resolve() == Path(data).resolve():
        raise InputError(f"--to {to} is a folder, or the data itself.\nName another file.")
    columns = config.data.columns.model_dump(exclude_none=True)
    records = list(
        read_records(
            data, DataConfig(columns=columns, system=config.data.system, on_error=config.data.on_error)
        )
    )
    for record in records:
        if not _prompt(record):
            raise InputError(
                f"{record.origin}: the record has no turn to answer.\nGive conversations, not plain text."
            )
    return records


def _prompt(record: Record) -> Chat:
    """All before the last turn if that is the assistant's, else all."""
    turns = record.chat()
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns


def _answer_all(responder: Responder, records: list[Record], to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        file = to.open("w", encoding="utf-8")
    except OSError as error:
        raise InputError(f"{to} cannot be written ({error.strerror}).\nGive another --to.") from None
    with file:
        for record in tqdm(records, unit=" records", disable=None):
            messages = _prompt(record)
            reference = next(iter(record.chat()[len(messages) :]), {})
            try:
                answer = responder.answer(messages, tools=record.tools, kwargs=record.template_kwargs)
            except InputError as error:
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
