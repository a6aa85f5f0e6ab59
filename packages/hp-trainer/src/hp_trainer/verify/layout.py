"""`verify`: one step in the run's layout, against plain transformers on one process."""

import copy
import gc
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from hp_base import InputError, note
from hp_mesh import Device, MeshContext, World
from hp_models import PretrainedLoader, auto_class, use_torch_operators
from hp_models.plain_step import PlainStep
from hp_sampling import Completion
from hp_trainer.algorithm import SFT, RunContext
from hp_trainer.app import App
from hp_trainer.choices.from_data import read_and_choose
from hp_trainer.config.reading import overridden
from hp_trainer.config.schema import Config
from hp_trainer.data.dataset import with_app_choices
from hp_trainer.data.loader import DataLoader
from hp_trainer.data.schedule import Schedule
from hp_trainer.events import StepOutput
from hp_trainer.memory.fit import check_reference_fits
from hp_trainer.runtime.launcher import usable_cores
from hp_trainer.runtime.mesh import open_mesh
from hp_trainer.runtime.process import no_progress_bars
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.masters import pretrained
from hp_trainer.trainer.model.builder import DTYPES, with_adapter_settings
from hp_trainer.trainer.model.frozen_spec import FrozenSpec
from hp_trainer.trainer.model.spec import build_spec
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.parity.compare import Comparison, away_from_zero, compare, plain_step, run_in_layout
from hp_trainer.trainer.setup import Setup, frozen_models
from hp_trainer.trainer.trainer import Trainer
from hp_trainer.verify.bf16 import compare_in_bf16
from hp_trainer.verify.plain_trainer import PlainTrainer


def verify_layout(config: Config, app: App, layers: int | None, precision: str = "fp32") -> Comparison | None:
    """Return the verdict on rank 0, and None on the others. `layers` keeps only the model's first ones."""
    with tempfile.TemporaryDirectory(prefix="hp-verify-") as scratch:
        with open_mesh(config) as (mesh, device):
            against_reference = _layout_side(config, app, layers, precision, mesh, device, Path(scratch))
        # The other ranks end here, which leaves their memory and cores to the reference.
        if mesh.rank:
            return None
        gc.collect()
        threads = torch.get_num_threads()
        torch.set_num_threads(usable_cores() if World.current().size > 1 else threads)
        try:
            return against_reference()
        finally:
            torch.set_num_threads(threads)


def describe(verdict: Comparison) -> str:
    """Return the verdict as the lines that `verify` prints."""
    in_bf16 = verdict.plain_bf16_error is not None
    plain = f"plain bf16 by {verdict.plain_bf16_error:.1e}; " if in_bf16 else ""
    lines = [
        f"loss {verdict.loss:.7f}; on one plain device {verdict.reference_loss:.7f}",
        f"of {verdict.parameters} gradients, the worst is {verdict.worst_parameter}: "
        f"off by {verdict.max_relative_error:.1e} ({plain}the limit is {verdict.error_limit:.1e})",
    ]
    if verdict.near_ties:
        lines.append(
            f"{verdict.near_ties} routing(s) were near-ties that rounding decides; "
            "the reference followed the layout"
        )
    if verdict.misrouted:
        lines.append(f"{verdict.misrouted} routing(s) differ by more than a near-tie")
    if verdict.ok:
        within = ", as nearly as plain bf16 does" if in_bf16 else ""
        lines.append(f"ok: this layout gives the one-device result{within}")
    elif in_bf16:
        lines.append("DIFFERENT: do not train with this layout in bf16")
    else:
        lines.append("DIFFERENT: do not train with this layout")
    return "\n".join(lines)


def _layout_side(
    config: Config,
    app: App,
    layers: int | None,
    precision: str,
    mesh: MeshContext,
    device: Device,
    scratch: Path,
) -> Callable[[], Comparison]:
    """Take the run's first step, and return a function that compares it with the reference.

    The gradients go to files, so that the two sides need not fit in memory together.
    """
    choices, data = read_and_choose(with_app_choices(config, app), date.today(), app)
    config = overridden(choices.config, {"generation.endpoint": None})  # A server has not these weights.
    source = copy.copy(data.preprocessor.source)
    source.config = _first_layers(source.config, layers)
    config = with_adapter_settings(config, source)
    if source.continued and layers:
        source.continued = source.continued.first_layers(layers)
    preprocessor = replace(data.preprocessor, source=source)
    frozen = frozen_models(config, app, preprocessor, DTYPES[precision], mesh.on_first_rank)
    spec = build_spec(
        config, app, preprocessor, data.profile, mesh, device, DTYPES[precision], frozen, gradients_only=True
    )
    check_reference_fits(spec.model, device, config)
    loader, builder = spec.open_weights(preprocessor, mesh.device), spec.builder
    if mesh.rank == 0:
        print(f"{source.name} in {precision} on {device.name}: {mesh.layout}", flush=True)
        if spec.plan.styles or spec.plan.stages:
            print(spec.plan, flush=True)
        if builder.path.note:
            note(builder.path.note)

    def initial(assign: Callable[[str, Tensor], None], *, wanted: Callable[[str], bool]) -> None:
        pretrained(spec, loader, lazily=False)(
            lambda name, value: assign(name, away_from_zero(name, value)), wanted=wanted
        )

    trainer = _Recording(
        Setup(spec, mesh, preprocessor, data.profile, loader, [], data.profile.edits, initial=initial)
    )
    module, completions = trainer.module, list[list[list[Completion]]]()
    trainer.completions = completions
    context = RunContext(data.dataset, data.prompt_format, mesh, {}, lambda work: work(), is_trial=True)
    records = DataLoader(data.dataset).records(next(iter(Schedule(config, data.dataset.order.epoch_size))))

    def first_step(on: Trainer) -> StepOutput:
        algorithm = (app.algorithm or SFT)(config)
        algorithm.start(context)
        return algorithm.step(on, algorithm.prepare(on, records))

    loss, routes = run_in_layout(partial(first_step, trainer), module)
    _tell_of_sharing([one.batch for one in module.passes], mesh)
    files, limits = _write_gradients(module, scratch), (trainer.max_seq_len, trainer.vocab_size)

    def plain_in(dtype: torch.dtype) -> PlainStep:
        # A model on `meta` has our names and rules, and none of the memory.
        ours, as_in_source = builder.build()
        return plain_step(_plain_model(loader, config, dtype, as_in_source), ours, config)

    def gradient(name: str) -> Tensor:
        stored: Tensor = torch.load(files[name])
        return stored

    def take_step(plain: PlainStep) -> float:
        reference, teacher = (
            _plain_frozen(one, plain.dtype) if one else None for one in (frozen.reference, frozen.teacher)
        )
        settings = (list(files), routes, precision == "bf16", preprocessor.media, iter(completions), *limits)
        return first_step(cast(Trainer, PlainTrainer(plain, reference, teacher, *settings))).loss

    def against_reference() -> Comparison:
        if precision == "bf16":
            return compare_in_bf16(plain_in, take_step, loss, routes, list(files), gradient)
        plain = plain_in(torch.float32)
        return compare(plain, take_step(plain), loss, list(files), gradient)

    return against_reference


class _Recording(Trainer):
    """It keeps what it samples, since the reference must learn from the same tokens."""

    completions: list[list[list[Completion]]]

    def sample(self, *arguments: Any, **options: Any) -> list[list[Completion]]:
        self.completions.append(super().sample(*arguments, **options))
        return self.completions[-1]


def _tell_of_sharing(batches: list[GlobalBatch], mesh: MeshContext) -> None:
    own = sum(int(one.shared.sum()) for batch in batches for one in batch.micro_batches)
    shared = sum(mesh.gather_objects(own)) * mesh.dp.size // mesh.size
    if mesh.rank == 0 and shared:
        print(f"{shared:,} of the step's {sum(b.tokens for b in batches):,} tokens are shared", flush=True)


def _plain_frozen(spec: FrozenSpec, dtype: torch.dtype) -> PlainStep:
    (ours, as_in_source), config = spec.builder.build(), spec.builder.config
    loader = ours.frozen.open(spec.preprocessor.source, as_in_source, None)
    return plain_step(_plain_model(loader, config, dtype, as_in_source), ours, config, frozen=True)


def _write_gradients(module: TrainModule, scratch: Path) -> dict[str, Path]:
    files = {name: scratch / str(index) for index, name in enumerate(module.parameters.shapes)}
    for name, file in files.items():
        gradient = module.parameters.gather(name, gradient=True)
        if module.mesh.rank == 0:
            try:
                torch.save(gradient, file)
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"the gradients do not fit in {scratch} ({error}).\nSet TMPDIR to a folder with room."
                ) from None
    return files


def _first_layers(config: PreTrainedConfig, layers: int | None) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    if layers is not None and layers < (before := text.num_hidden_layers):
        for key, value in vars(text).items():
            if isinstance(value, list) and len(value) == before and ("layer" in key or "block" in key):
                vars(text)[key] = value[:layers]
        text.num_hidden_layers = layers
    return config


@torch.no_grad()
def _plain_model(loader: PretrainedLoader, config: Config, dtype: torch.dtype, like: PreTrainedModel) -> Any:
    """Load the model as plain transformers does, with eager attention. `like` is ours, on `meta`."""
    source, verbosity = loader.source, logging.get_verbosity()
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    options["trust_remote_code"] = source.trust_remote_code
    logging.set_verbosity_error()  # transformers would list the layers that --layers leaves out.
    try:
        with no_progress_bars():
            if config.model.from_scratch or source.quantization:
                model = auto_class(source.config).from_config(copy.deepcopy(source.config), **options)
                # Unlike from_pretrained, the constructor keeps nothing in fp32.
                for name, parameter in model.named_parameters():
                    if like.get_parameter(name).dtype == torch.float32:
                        parameter.data = parameter.float()
            else:
                folder = source.weight_files[0].parent
                options["use_kernels"] = False  # On a GPU, transformers would take layers from the Hub.
                model = auto_class(source.config).from_pretrained(folder, config=source.config, **options)
    finally:
        logging.set_verbosity(verbosity)
    if (known := len(model.get_input_embeddings().weight)) < loader.vocab_size:
        model.resize_token_embeddings(loader.vocab_size, mean_resizing=False)
        ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        for name, parameter in model.named_parameters():
            # Some families have a further embedding for each layer.
            if parameter in ends or (len(parameter) == loader.vocab_size and "per_layer" in name):
                parameter[known:] = parameter[:known].mean(0)
    # The reference for quantized weights is the plain model on the decoded ones.
    if config.model.from_scratch or source.quantization or source.continued or loader.formats:
        loader.load(lambda name, value: model.get_parameter(name).copy_(value), buffers_of=model)
    use_torch_operators(model)
    return model
