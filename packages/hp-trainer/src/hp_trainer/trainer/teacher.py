"""Distillation: a teacher's last hidden states, from which the student's head makes both models' logits."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hp_base import InputError
from hp_data import Sample
from hp_losses import Teacher
from hp_mesh import Axis, to_device
from hp_models import HiddenStates
from hp_trainer.events import StepOutput
from hp_trainer.trainer.batch import GlobalBatch
from hp_trainer.trainer.model.frozen_spec import FrozenSpec
from hp_trainer.trainer.module import TrainModule, load_frozen


@dataclass(frozen=True, kw_only=True)
class Distillation:
    """The weighted mean, over the targets, of the divergence from the teacher that the config names.

    `hp_losses.Teacher` gives the formula. `sft_weight` adds that multiple of the cross-entropy.
    """

    beta: float = 0.0
    temperature: float = 1.0
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.beta <= 1 and 0 < self.temperature < np.inf and 0 <= self.sft_weight < np.inf):
            raise InputError(
                f"{self} is impossible.\nGive beta from 0 to 1, temperature above 0, and no negative weight."
            )

    def output(self, sums: Tensor, weights: Tensor, divergence: float) -> StepOutput:
        """Return the loss, from the divergence and from the cross-entropy's sums and weights [sources]."""
        lm_loss = float(sums.sum() / weights.sum())
        return StepOutput(
            divergence + self.sft_weight * lm_loss, {"divergence": divergence, "lm_loss": lm_loss}
        )


class TeacherModel:
    """Making it loads the weights. Every rank makes each call."""

    def __init__(self, spec: FrozenSpec, student: TrainModule) -> None:
        self._mesh, self._module = student.mesh, load_frozen(spec, student)
        self._head_weight, self._bias = self._whole_head(spec.model.head_parameters)

    def attach(self, batch: GlobalBatch, loss: Distillation) -> GlobalBatch:
        """Return the student's batch, with what the head needs of the teacher in each micro-batch."""
        hidden = self._hidden_states([sample for b in batch.micro_batches for sample in b.samples])
        family, tasks = self._module.model.family, []
        for b, own in zip(batch.micro_batches, hidden.split(list(map(len, batch.places))), strict=True):
            # Samples that share a target share all before it, and so the teacher's state too.
            merged = own.new_zeros(len(b.targets), own.shape[1]).index_copy_(0, b.target_index, own)
            teacher = Teacher(
                hidden=merged,
                head_weight=self._head_weight,
                bias=self._bias,
                scale=family.logit_scale,
                softcap=family.logit_softcap,
                **vars(loss),
            )
            tasks.append(teacher)
        return batch.with_tasks(tasks, terms=("divergence",))

    def _hidden_states(self, samples: list[Sample]) -> Tensor:
        """Return the states [targets, width] of this data-parallel rank's samples, on the host.

        The ranks that train on the same samples divide them here, since the teacher has only FSDP.
        """
        module, axes = self._module, (self._mesh.tp, self._mesh.cp, self._mesh.pp)
        team = Axis()
        for axis in axes:
            team = Axis(team.size * axis.size, team.rank * axis.size + axis.rank)
        samples = list(map(self._readable, samples))
        batch = GlobalBatch.pack(samples, module.packing, team, media=module.spec.media)
        if module.packing.equal_counts:
            count = max(module.mesh.gather_objects(len(batch.micro_batches)))
            batch = GlobalBatch.pack(
                samples, replace(module.packing, min_count=count), team, media=module.spec.media
            )
        batch = batch.with_tasks([HiddenStates()] * len(batch.micro_batches))
        found = module.engine.evaluate(batch.micro_batches).per_row
        hidden = self._head_weight.new_zeros(sum(batch.target_counts), self._head_weight.shape[1])
        for b, places, own in zip(batch.micro_batches, batch.places, found, strict=True):
            at, rows = (to_device(index, hidden.device) for index in (places, b.target_index))
            hidden[at] = own[rows].to(hidden.dtype)
        for axis in (axis for axis in axes if axis.size > 1 and len(hidden)):
            dist.all_reduce(hidden, group=axis.group)
        return hidden.cpu()

    def _readable(self, sample: Sample) -> Sample:
        """A student with a larger head may end on an id that the teacher lacks. No state depends on it."""
        ids, known = sample.input_ids, self._module.model.family.vocab_size
        if ids[:-1].max() >= known:
            raise InputError(
                f"a sample has the token id {ids.max()}, and the teacher embeds {known}.\nEnd it there."
            )
        return sample if ids[-1] < known else replace(sample, input_ids=np.append(ids[:-1], ids[0]))

    @torch.no_grad()
    def _whole_head(self, names: dict[str, str]) -> tuple[Tensor, Tensor | None]:
        module = self._module
        found = {
            kind: module.parameters.whole(name, module.spec.parallel.compute_dtype, module.mesh.device)
            for kind, name in names.items()
        }
        if "token_rows" in found and module.model.adapter:
            tokens = torch.tensor(module.model.adapter.lora.tokens, device=module.mesh.device)
            found["weight"] = found["weight"].index_add(0, tokens, found["token_rows"])
        return found["weight"], found.get("bias")
