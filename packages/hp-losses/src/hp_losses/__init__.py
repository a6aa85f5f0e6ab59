"""Language-model losses as sums, so that any split of a step adds up to the same result."""

from hp_losses.aggregation import rank_average_scales
from hp_losses.chunked_head import TokenLoss, chunked_cross_entropy

__all__ = ["TokenLoss", "chunked_cross_entropy", "rank_average_scales"]
