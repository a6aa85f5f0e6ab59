"""Batched generation on a transformers model, and the functions that score its answers."""

from hp_sampling.attention import use_decode_kernel
from hp_sampling.errors import SamplingError, ScoringError
from hp_sampling.sampler import Sampler
from hp_sampling.scoring.functions import (
    BUILT_IN,
    chrf,
    exact_match,
    json_fields,
    json_match,
    json_valid,
    number_match,
    suitable_metrics,
    tool_call_match,
)
from hp_sampling.scoring.intervals import mean_with_interval
from hp_sampling.scoring.scorer import Scorer
from hp_sampling.scoring.tool_calls import find_tool_calls
from hp_sampling.sequences import Completion, Prompt

__all__ = [
    "BUILT_IN",
    "Completion",
    "Prompt",
    "Sampler",
    "SamplingError",
    "Scorer",
    "ScoringError",
    "chrf",
    "exact_match",
    "find_tool_calls",
    "json_fields",
    "json_match",
    "json_valid",
    "mean_with_interval",
    "number_match",
    "suitable_metrics",
    "tool_call_match",
    "use_decode_kernel",
]
