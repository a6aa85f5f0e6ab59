"""One step in a layout, and how far it is from the plain one."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_data import MediaReader, Sample
from hp_mesh import MeshContext
from hp_models import Inputs, Stage
from hp_trainer.config.schema import Config
from hp_trainer.engine import Engine
from hp_trainer.feed import Work
from hp_trainer.proof.plain import Document, PlainStep, Routes

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Verdict:
    loss: float
    reference_loss: float
    parameters: int
    max_relative_error: float
    worst_parameter: str
    near_ties: int  # routings that rounding decided, in which the reference followed the layout
    misrouted: int  # routings that differ by more

    @property
    def ok(self) -> bool:
        same_loss = abs(self.loss - self.reference_loss) < TOLERANCE * max(abs(self.reference_loss), 1e-3)
        return same_loss and self.max_relative_error < TOLERANCE


def away_from_zero(name: str, value: Tensor) -> Tensor:
    """A parameter at zero hides the gradients behind it, as LoRA's B does those of A."""
    if value.any() or not value.is_floating_point():
        return value
    digest = hashlib.blake2b(name.replace(".base_layer", "").encode(), digest_size=7).digest()
    return 0.02 * torch.randn(value.shape, generator=torch.Generator().manual_seed(int.from_bytes(digest)))


def run_in_layout(engine: Engine, stage: Stage, work: Work, mesh: MeshContext) -> tuple[float, Routes]:
    """The loss and each token's experts, on every rank. The gradients are left in the engine's weights."""
    routed: list[tuple[bytes, int, str, Tensor, Tensor]] = []

    def note(inputs: Inputs, choices: Any) -> None:
        assert inputs.routed
        rows, owners, positions = (
            inputs.routed.rows.cpu(),
            inputs.routed.documents.cpu(),
            inputs.routed.positions,
        )
        for document, path in enumerate(inputs.paths):
            own, ids = owners == document, inputs.whole_ids[path].numpy().tobytes()
            for name, chosen in choices.chosen.items():
                routed.append(
                    (ids, len(path), name, positions[own], chosen.flatten(0, -2).cpu()[rows[own]].long())
                )

    stage.eval()
    stage.on_routing = note if stage.routers.names else None
    reported = engine.forward_backward(work.batches, work.totals)
    loss = work.losses(mesh.sum(work.sums(reported, mesh.device)))["training/total_loss"]
    routes: dict[tuple[bytes, str], Tensor] = {}
    for ids, length, name, positions, chosen in (
        entry for part in mesh.gather_objects(routed) for entry in part
    ):
        routes.setdefault((ids, name), chosen.new_zeros(length, chosen.shape[1]))[positions] = chosen
    return loss, routes


def plain_step(model: Any, stage: Stage, config: Config) -> PlainStep:
    """The reference for `stage`, from a model with the same first weights."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(away_from_zero(name, parameter))
    return PlainStep(
        model,
        {name: away_from_zero(name, value) for name, value in stage.new_weights(config.training.seed)},
        config,
        tokens=stage.adapter.lora.tokens if stage.adapter else (),
        last_layer=stage.layer_names[-1] if stage.layer_names else "",
        routers=stage.routers.names,
        sigmoid=stage.routers.sigmoid,
    )


def compare(
    plain: PlainStep,
    samples: Sequence[Sample],
    loss: float,
    routes: Routes,
    names: Sequence[str],
    gradient: Callable[[str], Tensor],
    media: MediaReader | None = None,
) -> Verdict:
    """`names` are the trained parameters; `gradient` gives the layout's, one at a time."""
    trained = set(names)
    for name, parameter in plain.parameters.items():
        parameter.requires_grad_(name in trained)
    documents: list[Document] = []
    for sample in samples:
        ids = torch.from_numpy(sample.input_ids).long()
        arguments = (
            partial(media.model_inputs, ids, sample.media) if media else partial(dict, input_ids=ids[None])
        )
        documents.append((ids, torch.from_numpy(sample.weights), arguments))
    reference_loss = plain.run(documents, routes)

    def expected() -> Iterator[tuple[str, Tensor]]:
        for name in names:
            found = plain.parameters[name].grad
            yield name, torch.zeros_like(plain.parameters[name]) if found is None else found

    floor = 1e-4 * math.hypot(*(_norm(tensor) for _, tensor in expected()))
    errors: Mapping[str, float] = {
        name: _norm(gradient(name) - tensor) / (_norm(tensor) + floor or 1) for name, tensor in expected()
    }
    worst = max(errors, key=lambda name: math.inf if math.isnan(errors[name]) else errors[name])
    return Verdict(loss, reference_loss, len(errors), errors[worst], worst, plain.near_ties, plain.misrouted)


def _norm(tensor: Tensor) -> float:
    return math.hypot(*(float(piece.norm()) for piece in tensor.flatten().split(1 << 18)))
