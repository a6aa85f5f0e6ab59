"""The output head and the losses that are computed from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from hp_kernels import add_product, gradient_sum, linear_forward
from hp_losses import TokenLoss, VocabShard, chunked_cross_entropy
from hp_models.adapters.lora import Adapter
from hp_models.architecture.families import Family
from hp_models.forward.inputs import HeadTargets, ModelInputs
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
        shard, smoothing, z_loss = inputs.shard, objective.label_smoothing, objective.z_loss
        if self.chunked:
            main = self._chunked_loss(output, inputs.rows[0], shard, temperature, smoothing, z_loss)
        else:
            main = _loss_of_logits(output, inputs.rows[0], temperature, smoothing, z_loss)
        total, per_row, terms = main.total, main.per_row, {"z_loss": main.z_term}
        if mtp_outputs:
            depths = zip(mtp_outputs, inputs.rows[1:], strict=True)
            mtp_loss = torch.stack([self._chunked_loss(*d, shard, temperature).total for d in depths]).sum()
            total, terms["mtp_loss"] = total + mtp_loss, mtp_loss.detach()
        if shard is not None and shard.start > 0:
            # Every rank of a sharded head has the whole loss, and only the first reports it.
            per_row, terms = torch.zeros_like(per_row), {key: torch.zeros_like(terms[key]) for key in terms}
        per_target = per_row.new_zeros(inputs.target_count).index_copy(0, inputs.computed, per_row)
        return LossOutput(total, per_target, terms)

    def _chunked_loss(
        self,
        hidden: Tensor,
        targets: HeadTargets,
        shard: VocabShard | None,
        temperature: float,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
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
        )


def _loss_of_logits(
    logits: Tensor, targets: HeadTargets, temperature: float, label_smoothing: float, z_loss: float
) -> TokenLoss:
    logits = logits[0, targets.rows].float()
    if temperature != 1:
        logits = logits / temperature
    losses = F.cross_entropy(logits, targets.targets, reduction="none", label_smoothing=label_smoothing)
    z_term = z_loss * logits.logsumexp(-1).square().dot(targets.weights) if z_loss else losses.new_zeros(())
    return TokenLoss(losses.dot(targets.weights) + z_term, losses.detach(), z_term.detach())
