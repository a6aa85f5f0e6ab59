"""A frozen model, laid out beside the one that is trained."""

from hp_mesh import MeshContext
from hp_parallel import ParallelConfig
from hp_trainer.config.needs import OtherModel
from hp_trainer.trainer.model.builder import plan_of
from hp_trainer.trainer.model.extensions import Extensions
from hp_trainer.trainer.model.spec import ParallelModelSpec
from hp_trainer.trainer.module import TrainModule, pretrained


def load_frozen(wanted: OtherModel, beside: TrainModule) -> TrainModule:
    """Lay the model out over the same ranks, and load its weights. Every rank calls this."""
    trained, mesh, frozen = beside.spec, beside.mesh, beside.spec.others[wanted]
    if (layout := frozen.layout(mesh.layout)) != mesh.layout:
        mesh = MeshContext(layout, mesh.device, timeout_seconds=trained.config.training.timeout_seconds)
    builder, tokens = frozen.builder, trained.micro_batch_tokens
    model, as_in_source = builder.build()
    spec = ParallelModelSpec(
        builder,
        model,
        as_in_source,
        plan_of(builder.config, model, layout),
        ParallelConfig(compute_dtype=builder.dtype),
        # Here a rank has all of a micro-batch's tokens.
        tokens and max(tokens // beside.mesh.cp.size, 1),
        groups=[],
        fp8=False,
        extensions=Extensions(),
        longest=trained.longest,
    )
    module = TrainModule(spec, mesh, pretrained(spec, spec.open_weights(frozen.preprocessor)))
    model.register_forward_pre_hook(lambda *_: beside.on_progress())
    return module
