"""Before weights load, the run's layout is tried on a small random copy of the model."""

from dataclasses import replace

import numpy as np
import torch

from hp_data import Sample
from hp_mesh import MeshContext
from hp_models import Family, Method, ModelError, ModelSource, miniature
from hp_parallel import ParallelConfig
from hp_trainer.assembly import assemble, plan_of
from hp_trainer.config.schema import Config
from hp_trainer.engine import EngineFactory
from hp_trainer.errors import InputError, first_line
from hp_trainer.feed import Work
from hp_trainer.proof.comparison import away_from_zero, compare, plain_step, run_in_layout

_LENGTHS, _COMMON = (13, 7, 22, 9, 3), 10


def rehearse(
    config: Config,
    source: ModelSource,
    method: Method,
    mesh: MeshContext,
    parallel: ParallelConfig,
    make_engine: EngineFactory,
) -> str | None:
    """Refuse unless it gives the one-device gradients. Returns a note if there is no small copy to try."""
    layout = mesh.layout
    if not (layout.splits_the_model or config.model.mtp_depth or config.loss.moe_balance_weight):
        return None
    try:
        model = miniature(
            source.config, tp=layout.tp, ep=layout.ep, trust_remote_code=source.trust_remote_code
        )
    except ModelError as error:
        if method.note and str(error) in method.note and layout.splits_the_model:
            raise InputError(
                f"{source.name} cannot be checked with {layout}, since {error}.\n"
                "Use FSDP alone, which serves every model."
            ) from None
        return f"this layout was not tried on the model, since {error}; `verify` checks the real one"
    words, generator = Family.of(model.config).vocab_size, np.random.default_rng(0)
    samples = [
        Sample(generator.integers(words // 2, words, n, np.int32), (np.arange(n) > 1).astype(np.float32))
        for n in _LENGTHS
    ]
    samples[2].input_ids[:_COMMON] = samples[0].input_ids[:_COMMON]
    try:
        stage = assemble(config, model.config, method, tokens=[words - 1]).stage
        settings = replace(parallel, compute_dtype=torch.float32, check_runtime=False)
        graph = config.graph.model_copy(update={"inductor_mode": "off", "dump_path": None})
        uncompiled = config.model_copy(update={"graph": graph})
        engine = make_engine(stage, plan_of(config, stage, layout), mesh, settings, uncompiled)
        name_here = stage.adapter.name_in_model if stage.adapter else str
        for name, value in (*model.named_parameters(), *stage.new_weights(config.training.seed)):
            engine.weights.assign(name_here(name), away_from_zero(name, value.detach()))
        engine.weights.after_update()
        packing = replace(engine.needs, max_tokens=32, min_shared=engine.needs.min_shared and 1)
        work = Work.of(samples, [], 1, config, packing, mesh)
        loss, routes = run_in_layout(engine, stage, work, mesh)
        gradients = {name: engine.weights.gather(name, gradient=True) for name in engine.weights.shapes}
        verdict = mesh.on_first_rank(
            lambda: compare(
                plain_step(model, stage, config),
                samples,
                loss,
                routes,
                list(gradients),
                gradients.__getitem__,
            )
        )
        if verdict.ok:
            return None
        fault = f"the gradient of {verdict.worst_parameter} is off by {verdict.max_relative_error:.1e}"
    except Exception as error:  # a model that does not take this layout may fail in any way
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        fault = first_line(error, named=True)
    extras = {
        "model.mtp_depth": config.model.mtp_depth,
        "loss.moe_balance_weight": config.loss.moe_balance_weight,
    }
    asked = ", ".join([str(layout), *(key for key, value in extras.items() if value)])
    fix = "Correct the plan with accelerator.plan_overrides, or use" if layout.tp > 1 else "Use"
    raise InputError(
        f"{source.name} does not give the one-device result with {asked}. In a small copy of it, {fault}.\n"
        f"{fix} fewer of these; FSDP alone serves every model."
    )
