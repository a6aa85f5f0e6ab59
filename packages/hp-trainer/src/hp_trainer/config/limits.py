"""The limits on numbers that would otherwise take all memory or time. docs/limits.md lists every limit."""

from hp_base import InputError

MAX_RANKS = 65_536
MAX_LOCAL_RANKS = 1024
_RANK_FOR_ANY_MODEL = 1024


def check_lora_rank(rank: int, model: str, hidden_size: int | None) -> None:
    """Refuse a rank above the model's width, which no update of its matrices can have.

    A narrow model takes the ranks of usual configs all the same.
    """
    if rank > (limit := max(hidden_size or 0, _RANK_FOR_ANY_MODEL)):
        raise InputError(
            f"lora.rank={rank} is over the limit of {limit:,} for {model}, whose hidden size is "
            f"{hidden_size}.\nLower it; ranks from 8 to 256 are usual, and 0 trains all weights."
        )
