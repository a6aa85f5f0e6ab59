"""Language-model losses as sums, so that any split of a step adds up to the same result."""

from hp_losses.aggregation import rank_average_scales
from hp_losses.auxiliary import moe_balance_loss, multi_token_rows, multi_token_scales
from hp_losses.chunked_head import TokenLoss, chunked_cross_entropy, head_workspace
from hp_losses.distillation import Teacher
from hp_losses.logits_loss import use_head_kernel
from hp_losses.policy import group_advantages, kl_estimate, policy_loss, sampler_correction
from hp_losses.preference import dpo_loss, ipo_loss, kto_loss, orpo_loss, simpo_loss
from hp_losses.vocab_parallel import VocabShard, cross_entropy, nll_loss

__all__ = [
    "Teacher",
    "TokenLoss",
    "VocabShard",
    "chunked_cross_entropy",
    "cross_entropy",
    "dpo_loss",
    "group_advantages",
    "head_workspace",
    "ipo_loss",
    "kl_estimate",
    "kto_loss",
    "moe_balance_loss",
    "multi_token_rows",
    "multi_token_scales",
    "nll_loss",
    "orpo_loss",
    "policy_loss",
    "rank_average_scales",
    "sampler_correction",
    "simpo_loss",
    "use_head_kernel",
]
