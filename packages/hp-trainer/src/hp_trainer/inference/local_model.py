"""The one way to load a model for generation: as training holds it, on one device, without an optimizer."""

import copy
import gc
import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hp_base import InputError
from hp_mesh import Device
from hp_models import ExecutionPath, Family, with_vision_tower
from hp_sampling import Sampler
from hp_trainer.checkpoint.identity import differences, identify_weights
from hp_trainer.checkpoint.migrations import drop_unread_adapter
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.checkpoint.tensors import weight_reader
from hp_trainer.config.schema import Config
from hp_trainer.folder.files import RunFolder
from hp_trainer.memory.estimate import GB, USABLE
from hp_trainer.trainer.model.builder import ModelBuilder
from hp_trainer.trainer.model.frozen_spec import frozen_builder, frozen_config
from hp_trainer.trainer.model.preprocessor import Preprocessor, open_model
from hp_trainer.trainer.sampling import make_sampler
from hp_trainer.trainer.whole_model import WholeModel


class LocalModel:
    """Making it checks that the weights are there, and fit. It is prompted as `prompted` says.

    `by_peft` is the folder of an adapter that hp cannot reproduce, which peft then puts on top.
    """

    def __init__(
        self,
        builder: ModelBuilder,
        config: Config,
        prompted: Preprocessor,
        device: Device,
        by_peft: Path | None = None,
    ) -> None:
        assert builder.source
        self._config, self._prompted, self._device, self._by_peft = config, prompted, device, by_peft
        self._whole = whole = WholeModel(builder, device.torch)
        seed = config.training.seed if builder.config.model.from_scratch else None
        self._loader = whole.model.frozen.open(builder.source, whole.as_in_source, seed, device.torch)
        self._held = ExitStack()
        self.checkpoint: Checkpoint | None = None  # one whose checksums hold
        whole.ready(fused=not by_peft)
        size = sum(p.numel() * whole.dtypes[n].itemsize for n, p in whole.model.model.named_parameters())
        self._spare = USABLE * (device.memory or math.inf) - size
        if self._spare < 0:
            raise InputError(
                f"{builder.source.name} takes {size / GB:,.1f} GB, which {device.name} does not have.\n"
                "Add training.precision=bf16, or serve a GGUF export."
            )

    @classmethod
    def of_files(
        cls, config: Config, own: Preprocessor, device: Device, dtype: torch.dtype, quantization: str
    ) -> "LocalModel":
        """Return a model's folder or an adapter's, as its files have it."""

        def builder(of: Preprocessor, quantization: str) -> ModelBuilder:
            return frozen_builder(
                frozen_config(config, of.source.name, quantization), of, ExecutionPath(), dtype
            )

        if not (adapter := own.source.continued):
            return cls(builder(own, quantization), config, own, device)
        with suppress(InputError):  # If the adapter is not the cause, the error comes again below.
            return cls(builder(own, quantization), config, own, device)
        base = copy.copy(own.source)
        base.continued = None
        return cls(builder(replace(own, source=base), "none"), config, own, device, adapter.files[0].parent)

    def load(self) -> Sampler:
        """Return a sampler of the files' weights, under those of `checkpoint`. It works until `release`."""
        whole, weights = self._whole, dict[str, Tensor]()

        def keep(name: str, value: Tensor) -> None:
            weights[name] = value.to(self._device.torch, whole.dtypes[name])

        whole.model.load(self._loader, keep, seed=self._config.training.seed, wanted=lambda _: True)
        if checkpoint := self.checkpoint:
            read = weight_reader(checkpoint)
            for name in weights.keys() & set(checkpoint.trained):
                keep(name, read(name))
        model: Any = self._held.enter_context(whole.holding(lambda name, _: weights.pop(name)))
        if self._by_peft:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, self._by_peft)
        sampler = make_sampler(model, self._prompted.tokenizer, self._config.generation, self._spare)
        self._held.callback(sampler.reset)  # Its captured steps hold the weights too.
        sampler.stop_token_ids = {
            *self._prompted.prompt_format().stop_token_ids,
            *self._prompted.source.adapter_stop_token_ids,
        }
        return sampler

    def release(self) -> None:
        """Free the weights, so that another model has the device to itself."""
        self._held.close()
        gc.collect()


def builder_at_start(
    run: RunFolder, config: Config, export: Preprocessor, dtype: torch.dtype
) -> ModelBuilder:
    """Return the builder of the model that a run began with. `export` is that of its model/."""
    source, steps = open_model(config.model), run.steps()
    record = Checkpoint.read(run.checkpoint(steps[-1])).record if steps else None
    if identity := record.identity if record else run.noted("base"):
        drop_unread_adapter(source, identity)
        if differences(identity, identify_weights(config, source)):
            raise InputError(f"{source.name} no longer holds the weights that the run started from.")
    if export.media:
        source.config = with_vision_tower(source.config)
    vocab_size = Family.of(export.source.config).vocab_size
    grown = vocab_size if vocab_size > Family.of(source.config).vocab_size else 0
    rows, media = record.untrained_tokens if record else (), export.media is not None
    return ModelBuilder(config, source.config, ExecutionPath(), dtype, grown, rows, media, source)
