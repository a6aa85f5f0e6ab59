"""One step in a layout, and how far its loss and gradients are from those of plain transformers."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_base import seed_of
from hp_data import MediaReader, Sample
from hp_models import ModelInputs, ModelWithLoss, Objective
from hp_models.plain_step import Document, PlainStep, Routes
from hp_trainer.config.schema import Config
from hp_trainer.events import StepOutput
from hp_trainer.trainer.module import TrainModule

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """How a layout's step compares with the reference's."""

    loss: float
    reference_loss: float
    parameters: int
    max_relative_error: float
    worst_parameter: str
    near_ties: int  # routings that rounding decided, in which the reference followed the layout
    misrouted: int  # routings that differ by more
    precision: str
    error_limit: float  # of the worst parameter, which is the one that comes nearest to its limit
    loss_limit: float  # of the difference between the losses
    plain_bf16_error: float | None = None  # of the worst parameter

    @property
    def ok(self) -> bool:
        # In fp32 the reference keeps its own experts, so a wrong routing shows in the gradients.
        routed = self.precision == "fp32" or not self.misrouted
        same_loss = abs(self.loss - self.reference_loss) < self.loss_limit
        return routed and same_loss and self.max_relative_error < self.error_limit


def away_from_zero(name: str, value: Tensor) -> Tensor:
    """Replace an all-zero parameter with noise. It would hide other gradients, as LoRA's B hides A's."""
    if value.any() or not value.is_floating_point():
        return value
    generator = torch.Generator().manual_seed(seed_of(name.replace(".base_layer", "")))
    return 0.02 * torch.randn(value.shape, generator=generator)


def run_in_layout(step: Callable[[], StepOutput], module: TrainModule) -> tuple[float, Routes]:
    """Return the step's loss and each token's experts, on every rank. The gradients stay in the module."""
    model, calls = module.model, list[tuple[ModelInputs, dict[str, Tensor]]]()

    def before_mtp_experts(name: str, _: Any, given: tuple[Tensor, ...]) -> None:
        # A recomputation comes second, and graph mode runs hooks only on fake tensors.
        for chosen in (t for t in given if type(t) is Tensor and not t.is_floating_point()):
            calls[-1][1].setdefault(name, chosen)

    model.eval()
    with ExitStack() as hooks:
        if model.routers.names:
            model.on_routing = lambda inputs, choices: calls.append((inputs, dict(choices.chosen)))
            for name, part in model.model.named_modules():
                if name.startswith("mtp.") and name.endswith(".experts"):
                    hook = partial(before_mtp_experts, name.removesuffix(".experts"))
                    hooks.enter_context(part.register_forward_pre_hook(hook))
        loss = step().loss

    routed: list[tuple[bytes, int, str, Tensor, Tensor]] = []
    for inputs, choices in calls:
        assert inputs.routed
        rows, owners = inputs.routed.rows.cpu(), inputs.routed.documents.cpu()
        positions = inputs.routed.positions
        for document, path in enumerate(inputs.paths):
            own, ids = owners == document, inputs.whole_ids[path].numpy().tobytes()
            for name, chosen in choices.items():
                routed.append(
                    (ids, len(path), name, positions[own], chosen.flatten(0, -2).cpu()[rows[own]].long())
                )
    routes: dict[tuple[bytes, str], Tensor] = {}
    for ids, length, name, positions, chosen in (
        entry for part in module.mesh.gather_objects(routed) for entry in part
    ):
        routes.setdefault((ids, name), chosen.new_zeros(length, chosen.shape[1]))[positions] = chosen
    return loss, routes


def plain_step(model: Any, ours: ModelWithLoss, config: Config, *, frozen: bool = False) -> PlainStep:
    """Return the reference for our model, from a plain one with the same initial weights."""
    changed, lora = (lambda _, value: value) if frozen else away_from_zero, config.lora
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(changed(name, parameter))
    return PlainStep(
        model,
        {name: changed(name, value) for name, value in ours.new_weights(config.training.seed)},
        Objective(mtp_depth=config.model.mtp_depth, **config.loss.terms),
        lora_scale=lora.scale,
        tokens=ours.adapter.lora.tokens if ours.adapter else (),
        last_layer=ours.layer_names[-1] if ours.layer_names else "",
        routers=ours.routers.names,
        sigmoid=ours.routers.sigmoid,
    )


def as_documents(samples: Sequence[Sample], media: MediaReader | None = None) -> list[Document]:
    """Return the samples as the reference takes them."""
    documents: list[Document] = []
    for sample in samples:
        ids = torch.from_numpy(sample.input_ids).long()
        arguments = (
            partial(media.model_inputs, ids, sample.media) if media else partial(dict, input_ids=ids[None])
        )
        documents.append((ids, torch.from_numpy(sample.weights), arguments))
    return documents


def compare(
    plain: PlainStep,
    reference_loss: float,
    loss: float,
    names: Sequence[str],
    gradient: Callable[[str], Tensor],
) -> Comparison:
    """Compare with the reference, which has taken its step in fp32.

    `names` are the trained parameters, and `gradient` gives the layout's, one at a time.
    """
    scales = error_scales(plain.gradients)
    errors = {name: norm_of(gradient(name) - plain.gradients[name]) / scales[name] for name in names}
    worst = worst_of(errors)
    return Comparison(
        loss,
        reference_loss,
        len(errors),
        errors[worst],
        worst,
        plain.near_ties,
        plain.misrouted,
        precision="fp32",
        error_limit=TOLERANCE,
        loss_limit=TOLERANCE * max(abs(reference_loss), 1e-3),
    )


def error_scales(expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return what each gradient's error is relative to: its norm, and a floor for those that should be 0."""
    norms = {name: norm_of(tensor) for name, tensor in expected.items()}
    floor = 1e-4 * math.hypot(*norms.values())
    return {name: norm + floor or 1 for name, norm in norms.items()}


def worst_of(errors: Mapping[str, float]) -> str:
    """Return the name with the largest error. Nothing is worse than NaN."""
    return max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])


def norm_of(tensor: Tensor) -> float:
    """Return the norm, taken in pieces, since one long fp32 sum loses its small terms."""
    return math.hypot(*(float(piece.norm()) for piece in tensor.flatten().split(1 << 18)))
