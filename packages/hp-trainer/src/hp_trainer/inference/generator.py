"""A trained model's greedy answers, through plain transformers."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, TextStreamer

from hp_data import (
    MediaReader,
    Message,
    Origin,
    place_media,
    template_messages,
)
from hp_mesh import Device
from hp_models import Family, ModelSource, auto_class
from hp_trainer.app import App
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError
from hp_trainer.runtime.console import say
from hp_trainer.runtime.process import no_progress_bars
from hp_trainer.trainer.model.preprocessor import open_media


class _Streamer(TextStreamer):
    """It prints an answer as it comes, with its control characters escaped."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        say(text, end="\n" if stream_end else "")


class Generator:
    """A model, prompted the way `config` trained it."""

    def __init__(self, name: str, config: Config, device: Device, app: App, max_new_tokens: int) -> None:
        self._config, self._device, self._max_new_tokens = config, device.torch, max_new_tokens
        folder = Path(name).expanduser()
        # transformers itself applies an adapter that lies beside a whole model.
        alone = (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()
        adapter = folder if alone else None
        base, revision = _base_of(adapter) if adapter else (name, None)
        source = ModelSource(base, revision=revision, trust_remote_code=config.model.trust_remote_code)
        self.media = open_media(config, source, app.media)
        self._tokenizer, self._positions = source.tokenizer, Family.of(source.config).max_positions
        with no_progress_bars():
            self._model: Any = auto_class(source.config).from_pretrained(
                source.weight_files[0].parent,
                dtype="auto" if device.torch.type != "cpu" else torch.float32,
                trust_remote_code=source.trust_remote_code,
            )
        if adapter:
            self._load_adapter(adapter, source.trust_remote_code)
        self._model.to(device.torch)

    def _load_adapter(self, adapter: Path, trust_remote_code: bool) -> None:
        from peft import PeftModel

        if (adapter / "tokenizer_config.json").is_file():
            own, self._tokenizer = (
                self._tokenizer,
                AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code),
            )
            self._tokenizer.chat_template = self._tokenizer.chat_template or own.chat_template
        if (adapter / "generation_config.json").is_file():
            self._model.generation_config = GenerationConfig.from_pretrained(adapter)
        if len(self._tokenizer) > (known := len(self._model.get_input_embeddings().weight)):
            self._model.resize_token_embeddings(len(self._tokenizer), mean_resizing=False)
            # The run began with these rows, and the adapter has only those that it trained.
            for layer in (self._model.get_input_embeddings(), self._model.get_output_embeddings()):
                for parameter in layer.parameters():
                    parameter.data[known:] = parameter.data[:known].mean(0)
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
        template = self._tokenizer.chat_template
        options = {**self._config.model.chat_template_kwargs, **(kwargs or {})}
        chat = template_messages(self._tokenizer, turns, options) if template else []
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
            streamer=_Streamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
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
