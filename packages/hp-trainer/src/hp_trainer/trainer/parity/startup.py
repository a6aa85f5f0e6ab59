"""The start-up parity check: before weights load, the layout is tried on a tiny random copy of the model."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hp_base import InputError, first_line
from hp_data import Sample
from hp_mesh import MeshContext
from hp_models import Family, ModelError, ModelSource, tiny_model
from hp_trainer.config.schema import for_trial
from hp_trainer.trainer.losses import cross_entropy
from hp_trainer.trainer.model.builder import ModelBuilder
from hp_trainer.trainer.model.spec import ParallelModelSpec
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.parity.compare import (
    Comparison,
    as_documents,
    away_from_zero,
    compare,
    plain_step,
    run_in_layout,
)

_LENGTHS, _COMMON_PREFIX, _MICRO_BATCH_TOKENS = (13, 7, 22, 9, 3), 10, 32


def check_parity(spec: ParallelModelSpec, source: ModelSource, mesh: MeshContext) -> str | None:
    """Refuse a layout that does not give the one-device gradients. Return a note if it cannot be tried."""
    config, layout, slow_path = spec.config, mesh.layout, spec.builder.path.note
    extras = {
        "model.mtp_depth": config.model.mtp_depth,
        "loss.moe_balance_weight": config.loss.moe_balance_weight,
    }
    if not (layout.splits_the_model or any(extras.values())):
        return None
    try:
        tiny = tiny_model(
            source.config, tp=layout.tp, ep=layout.ep, trust_remote_code=source.trust_remote_code
        )
    except ModelError as error:
        if slow_path and str(error) in slow_path and layout.splits_the_model:
            raise InputError(
                f"{source.name} cannot be checked with {layout}, since {error}.\n"
                "Use FSDP alone, which serves every model."
            ) from None
        return f"this layout was not tried on the model, since {error}; `verify` checks the real one"
    try:
        verdict = _one_step(spec, tiny, mesh)
        if verdict.ok:
            return None
        fault = f"the gradient of {verdict.worst_parameter} is off by {verdict.max_relative_error:.1e}"
    except Exception as error:  # A model that does not take this layout may fail in any way.
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        fault = first_line(error, named=True)
    asked = ", ".join([str(layout), *(key for key, value in extras.items() if value)])
    fix = "Correct the plan with accelerator.plan_overrides, or use" if layout.tp > 1 else "Use"
    raise InputError(
        f"{source.name} does not give the one-device result with {asked}. In a small copy of it, {fault}.\n"
        f"{fix} fewer of these; FSDP alone serves every model."
    )


def _one_step(real: ParallelModelSpec, tiny: PreTrainedModel, mesh: MeshContext) -> Comparison:
    vocab_size, config = Family.of(tiny.config).vocab_size, for_trial(real.config)
    # These keys make the samples below fill several micro-batches and share a prefix.
    data = config.data.model_copy(
        update={"packing": True, "share_prefixes": bool(config.data.share_prefixes)}
    )
    training = config.training.model_copy(update={"micro_batch_size": None})
    config = config.model_copy(update={"data": data, "training": training})
    builder = ModelBuilder(config, tiny.config, real.builder.path, token_rows=[vocab_size - 1])
    parallel = replace(
        real.parallel, compute_dtype=torch.float32, master_dtype=torch.float32, check_runtime=False
    )
    parallel = replace(parallel, mlp_chunk_tokens=min(parallel.mlp_chunk_tokens, _MICRO_BATCH_TOKENS // 4))
    spec = ParallelModelSpec.of(builder, mesh.layout, parallel, _MICRO_BATCH_TOKENS, max(_LENGTHS), real.app)
    model = spec.model

    def initial(assign: Callable[[str, Tensor], None], *, wanted: Callable[[str], bool]) -> None:
        name_here = model.adapter.name_in_model if model.adapter else str
        for name, value in (*tiny.named_parameters(), *model.new_weights(config.training.seed)):
            if wanted(name_here(name)):
                assign(name_here(name), away_from_zero(name, value.detach()))

    module = TrainModule(spec, mesh, initial)
    batch = module.pack(_samples(vocab_size))
    with torch.enable_grad():
        loss, routes = run_in_layout(lambda: cross_entropy(module, batch), module)
    gradients = {name: module.parameters.gather(name, gradient=True) for name in module.parameters.shapes}

    def against_reference() -> Comparison:
        plain, names = plain_step(tiny, model, config), list(gradients)
        return compare(
            plain, plain.run(as_documents(batch), routes, names), loss, names, gradients.__getitem__
        )

    return mesh.on_first_rank(against_reference)


def _samples(vocab_size: int) -> list[Sample]:
    generator = np.random.default_rng(0)
    samples = [
        Sample(
            generator.integers(vocab_size // 2, vocab_size, n, np.int32),
            (np.arange(n) > 1).astype(np.float32),
        )
        for n in _LENGTHS
    ]
    samples[2].input_ids[:_COMMON_PREFIX] = samples[0].input_ids[:_COMMON_PREFIX]
    return samples
