"""The output head and the losses that are computed from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import add_product, gradient_sum, linear_forward
from hp_losses import Teacher, TokenLoss, VocabShard, chunked_cross_entropy
from hp_mesh import to_device
from hp_models.adapters.lora import Adapter
from hp_models.architecture.families import Family
from hp_models.architecture.modules import SCORE_WEIGHT
from hp_models.forward.inputs import HeadTargets, HiddenStates, ModelInputs, Reweighting
from hp_models.forward.objective import LossOutput, Objective


@dataclass
class OutputHead:
    """Computes the cross-entropy of the model's own predictions and of each MTP depth's."""

    model: PreTrainedModel
    name: str
    family: Family
    adapter: Adapter | None
    chunked: bool  # If not, the decoder's output is the logits already.
    fused: bool = False  # whether to use hp's matmuls, and add to the head's gradient sum in the forward

    def loss(
        self,
        output: Tensor,
        mtp_outputs: Sequence[Tensor],
        inputs: ModelInputs,
        objective: Objective,
        temperature: float,
    ) -> LossOutput:
        """Return the loss of the decoder's and the MTP modules' outputs, each [1, local tokens, width]."""
        shard, targets, task, teacher = inputs.shard, inputs.rows[0], inputs.task, None
        options = (temperature, objective.label_smoothing, objective.z_loss)
        if isinstance(task, HiddenStates | Teacher) and not self.chunked:
            raise ValueError("distillation needs a chunked head")

        def main_loss() -> TokenLoss:
            if self.chunked:
                return self._chunked_loss(output, targets, shard, *options, teacher)
            return _loss_of_logits(output, targets, *options)

        if isinstance(task, HiddenStates):
            return LossOutput(output.new_zeros(()), _per_target(output[0, targets.rows], inputs), {})
        if isinstance(task, Teacher):
            teacher = replace(task, hidden=to_device(task.hidden, output.device)[inputs.computed])
        elif isinstance(task, Reweighting):
            with torch.no_grad():
                losses = _per_target(main_loss().per_row, inputs)
            targets = replace(targets, weights=targets.weights * task.factors(losses)[inputs.computed])
        main = main_loss()
        total, terms = main.total, {"divergence" if teacher else "z_loss": main.z_term}
        if mtp_outputs:
            depths = zip(mtp_outputs, inputs.rows[1:], strict=True)
            mtp_loss = torch.stack([self._chunked_loss(*d, shard, temperature).total for d in depths]).sum()
            total, terms["mtp_loss"] = total + mtp_loss, mtp_loss.detach()
        terms = {name: _reported(term, shard) for name, term in terms.items()}
        return LossOutput(total, _per_target(main.per_row, inputs), terms)

    def scores(self, hidden: Tensor, inputs: ModelInputs) -> LossOutput:
        """Return the weighted sum of minus the scores, from the decoder's output [1, local tokens, width]."""
        targets, weight = inputs.rows[0], self.model.get_parameter(SCORE_WEIGHT)
        values = -(hidden.squeeze(0).index_select(0, targets.rows).float() * weight.float()).sum(-1)
        weights, each = targets.weights, _per_target(values.detach(), inputs)
        if isinstance(inputs.task, Reweighting):
            weights = weights * inputs.task.factors(each.clone())[inputs.computed]
        return LossOutput(values.dot(weights), each, {})

    def _chunked_loss(
        self,
        hidden: Tensor,
        targets: HeadTargets,
        shard: VocabShard | None,
        temperature: float,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        teacher: Teacher | None = None,
    ) -> TokenLoss:
        head: Any = self.model.get_submodule(self.name)
        hidden = hidden.squeeze(0).index_select(0, targets.rows)
        head_sum = gradient_sum(head.weight) if self.fused and torch.is_grad_enabled() else None
        softcap = self.family.logit_softcap
        return chunked_cross_entropy(
            hidden,
            head.weight,
            targets.targets,
            targets.weights,
            bias=head.bias,
            added=self.adapter.token_logits(self.model, hidden) if self.adapter else None,
            # Dividing both the scale and the cap divides cap * tanh(scale * logits / cap).
            scale=self.family.logit_scale / temperature,
            softcap=softcap / temperature if softcap else None,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            shard=shard,
            head_gradient=head_sum() if head_sum else None,
            linear=linear_forward if self.fused else None,
            add_product=add_product,
            teacher=teacher,
        )


def _reported(value: Tensor, shard: VocabShard | None) -> Tensor:
    """Return zeros on all ranks of a sharded head but the first, since each has the whole loss."""
    return torch.zeros_like(value) if shard is not None and shard.start > 0 else value


def _per_target(values: Tensor, inputs: ModelInputs) -> Tensor:
    """Return this rank's values among all of the micro-batch's targets, with zeros for the others."""
    zeros = values.new_zeros(inputs.target_count, *values.shape[1:])
    return zeros.index_copy(0, inputs.computed, _reported(values, inputs.shard))


def _loss_of_logits(
    logits: Tensor, targets: HeadTargets, temperature: float, label_smoothing: float, z_loss: float
) -> TokenLoss:
    logits = logits[0, targets.rows].float()
    if temperature != 1:
        logits = logits / temperature
    losses = F.cross_entropy(logits, targets.targets, reduction="none", label_smoothing=label_smoothing)
    z_term = z_loss * logits.logsumexp(-1).square().dot(targets.weights) if z_loss else losses.new_zeros(())
    return TokenLoss(losses.dot(targets.weights) + z_term, losses.detach(), z_term.detach())
