"""A model's folder or an adapter's, loaded through plain transformers and prompted as it was trained."""

import json
import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase, TextStreamer

from hp_data import DataConfig, Message, Origin, Record, place_media
from hp_mesh import Device
from hp_models import ModelSource, auto_class, use_torch_operators
from hp_sampling import Completion, Prompt, Sampler
from hp_trainer.config.schema import Config
from hp_trainer.errors import InputError
from hp_trainer.runtime.console import say
from hp_trainer.runtime.process import no_progress_bars
from hp_trainer.trainer.model.preprocessor import MediaFactory, Preprocessor, open_media
from hp_trainer.trainer.sampling.ranks import make_sampler, prompter_of, stop_tokens


class _Streamer(TextStreamer):
    """It prints an answer as it comes, with its control characters escaped."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        say(text, end="\n" if stream_end else "")


class Generator:
    """Making it reads no weights. On a CPU it computes in fp32."""

    def __init__(self, name: str, config: Config, device: Device, media: MediaFactory | None) -> None:
        self._config, self._device, folder = config, device, Path(name).expanduser()
        # transformers itself applies an adapter that lies beside a whole model.
        alone = (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()
        self.adapter = adapter = folder if alone else None
        base, revision = _base_of(adapter) if adapter else (name, None)
        source = ModelSource(base, revision=revision, trust_remote_code=config.model.trust_remote_code)
        reader = open_media(config, source, media)
        settings = DataConfig(
            template_kwargs=config.model.chat_template_kwargs,
            stop_token_ids=source.stop_token_ids,
            media=reader,
            learn_from=config.needs.learn_from,
            **config.data.about_reading,
        )
        self.preprocessor = Preprocessor(source, _tokenizer_of(source, adapter), reader, settings)
        self.prompter = prompter_of(self.preprocessor, source.system_prompt(adapter))

    @cached_property
    def sampler(self) -> Sampler:
        source, device = self.preprocessor.source, self._device
        with no_progress_bars():
            model: Any = auto_class(source.config).from_pretrained(
                source.weight_files[0].parent,
                dtype="auto" if device.torch.type != "cpu" else torch.float32,
                trust_remote_code=source.trust_remote_code,
            )
        if device.torch.type == "cpu":
            use_torch_operators(model)
        model = self._with_adapter(model, self.adapter) if self.adapter else model
        spare = (device.memory or math.inf) - model.to(device.torch).get_memory_footprint()
        sampler = make_sampler(model, self.preprocessor.tokenizer, self._config.generation, spare)
        sampler.stop_token_ids |= stop_tokens(self.preprocessor, ())
        return sampler

    def _with_adapter(self, model: Any, adapter: Path) -> Any:
        from peft import PeftModel

        if (adapter / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(adapter)
        if (needed := len(self.preprocessor.tokenizer)) > (known := len(model.get_input_embeddings().weight)):
            model.resize_token_embeddings(needed, mean_resizing=False)
            # The run began with these rows, and the adapter has only those that it trained.
            for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
                for parameter in layer.parameters():
                    parameter.data[known:] = parameter.data[:known].mean(0)
        return PeftModel.from_pretrained(model, adapter)

    def opening(self, prompt: str, images: Sequence[str] = ()) -> list[Message]:
        """Return a conversation's first turns."""
        system, media = self.prompter.settings.system, self.preprocessor.media
        if images and not media:
            raise InputError("--image needs a vision-language model.\nUse hp-vlm-sft chat.")
        turns = [*([Message("system", system)] if system else []), Message("user", prompt)]
        paths = [str(Path(image).absolute()) for image in images]
        return place_media(turns, {"image": paths, "video": []}) if media else turns

    def answer(self, turns: Sequence[Message], *, stream: bool = False) -> str:
        """Return the answer to a conversation. With `stream`, print it as it comes."""
        prompt = self.prompter.encode(Record(Origin("."), "messages", tuple(turns)), "the prompt")
        if not stream:
            return complete(self.sampler, [prompt], self._config)[0].text
        streamer: Any = _Streamer(self.preprocessor.tokenizer, skip_special_tokens=True)
        (found,) = complete(
            self.sampler,
            [prompt],
            self._config,
            on_token=lambda _, token: streamer.put(torch.tensor([token])),
        )
        streamer.end()
        return found.text


def complete(
    sampler: Sampler, prompts: Sequence[Prompt], config: Config, **callbacks: Any
) -> list[Completion]:
    """Return one completion of each prompt, as the `generation` keys say."""
    keys = config.generation
    options = (keys.max_new_tokens, keys.temperature or 0, keys.top_p, config.training.seed)
    return [one for (one,) in sampler.sample(prompts, 1, *options, **callbacks)]


def _tokenizer_of(source: ModelSource, adapter: Path | None) -> PreTrainedTokenizerBase:
    if not (adapter and (adapter / "tokenizer_config.json").is_file()):
        return source.tokenizer
    own: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        adapter, trust_remote_code=source.trust_remote_code
    )
    own.chat_template = own.chat_template or source.tokenizer.chat_template
    return own


def _base_of(adapter: Path) -> tuple[str, str | None]:
    file = adapter / "adapter_config.json"
    try:
        settings = json.loads(file.read_text(encoding="utf-8"))
        return os.fspath(settings["base_model_name_or_path"]), settings.get("revision")
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} names no base model.\nSet base_model_name_or_path in it.") from None
