"""A run's model as training held it, quantized layers included, on one device and without an optimizer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hp_base import InputError
from hp_mesh import Device
from hp_models import ExecutionPath, Family, with_vision_tower
from hp_sampling import Sampler
from hp_trainer.checkpoint import checksums
from hp_trainer.checkpoint.identity import began_without_adapter, differences, identify_weights
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.checkpoint.tensors import weight_reader
from hp_trainer.config.schema import Config
from hp_trainer.memory.estimate import GB, USABLE
from hp_trainer.run.folder.files import RunFolder
from hp_trainer.trainer.model.builder import DTYPES, ModelBuilder, precision_on
from hp_trainer.trainer.model.preprocessor import Preprocessor, open_model
from hp_trainer.trainer.sampling.ranks import make_sampler, stop_tokens
from hp_trainer.trainer.sampling.whole_model import WholeModel


class RunModel:
    """Making it checks that the run's initial weights are there, and fit. `export` is that of model/."""

    def __init__(self, run: RunFolder, config: Config, export: Preprocessor, device: Device) -> None:
        self._config, self._export, self._device = config, export, device
        source, steps = open_model(config.model), run.steps()
        record = Checkpoint.read(run.checkpoint(steps[-1])).record if steps else None
        if record and began_without_adapter(record.identity, source):
            source.adapter_files = []
        if record and differences(record.identity, identify_weights(config, source)):
            raise InputError(f"{source.name} no longer holds the weights that the run started from.")
        if export.media:
            source.config = with_vision_tower(source.config)
        dtype = torch.float32 if device.traits.is_host else DTYPES[precision_on(device, config)]
        vocab_size = Family.of(export.source.config).vocab_size
        grown = vocab_size if vocab_size > Family.of(source.config).vocab_size else 0
        rows, media = record.untrained_tokens if record else (), export.media is not None
        builder = ModelBuilder(config, source.config, ExecutionPath(), dtype, grown, rows, media, source)
        self._whole = whole = WholeModel(builder, device.torch)
        seed = config.training.seed if config.model.from_scratch else None
        self._loader = whole.model.frozen.open(source, whole.as_in_source, seed)
        whole.ready()
        size = sum(p.numel() * whole.dtypes[n].itemsize for n, p in whole.model.model.named_parameters())
        self._spare = USABLE * (device.memory or math.inf) - size
        if self._spare < 0:
            raise InputError(f"{source.name} takes {size / GB:,.1f} GB, which {device.name} does not have.")
        # The export of a quantized run is decoded, and may not fit the device that trained it.
        step = run.exported_step()
        self.lean_checkpoint = (
            Checkpoint.read(run.checkpoint(step))
            if whole.model.frozen.formats and step in steps and step
            else None
        )

    @contextmanager
    def sampler(self, checkpoint: Checkpoint | None = None) -> Iterator[Sampler]:
        """Yield a sampler of the initial weights, or of a checkpoint's."""
        whole, weights = self._whole, dict[str, Tensor]()

        def keep(name: str, value: Tensor) -> None:
            weights[name] = value.to(self._device.torch, whole.dtypes[name])

        whole.model.load(self._loader, keep, seed=self._config.training.seed, wanted=lambda _: True)
        if checkpoint:
            checksums.require_sound(checkpoint.path)
            read, names = weight_reader(checkpoint), weights.keys() & set(checkpoint.trained)
            for name in names:
                keep(name, read(name))
        with whole.holding(lambda name, _: weights.pop(name)) as model:
            sampler = make_sampler(model, self._export.tokenizer, self._config.generation, self._spare)
            sampler.stop_token_ids = stop_tokens(self._export, ())
            yield sampler
