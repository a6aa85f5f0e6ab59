"""Batched generation on a transformers model, and the functions that score its answers."""

from hp_sampling.classifying import MOST_LABELS, Labels, commonest_spellings
from hp_sampling.clients.chat import ChatClient
from hp_sampling.clients.vllm import RemoteSampler, VllmClient
from hp_sampling.constraints import Constraints
from hp_sampling.engine.batch import first_cache_bytes
from hp_sampling.engine.client import SamplingClient
from hp_sampling.engine.engine import Engine
from hp_sampling.engine.generation import Generation
from hp_sampling.errors import SamplingError, ScoringError, ServerError
from hp_sampling.replies.layout import Layout
from hp_sampling.replies.reader import ReplyReader
from hp_sampling.replies.reply import Call, Reply
from hp_sampling.replies.streaming import ReplyStream, TextStream
from hp_sampling.sampler import Completer, Sampler
from hp_sampling.scoring.answers import Answer, text_of
from hp_sampling.scoring.choice import metrics_by_record, suitable_metrics
from hp_sampling.scoring.functions import (
    BUILT_IN,
    accuracy,
    can_score,
    chrf,
    exact_match,
    json_fields,
    json_match,
    json_valid,
    number_match,
    tool_arguments_match,
    tool_call_match,
    tool_call_valid,
    tool_name_match,
)
from hp_sampling.scoring.intervals import macro_f1, mean_with_interval
from hp_sampling.scoring.labels import count_words, normal_label
from hp_sampling.scoring.scorer import Scorer, total_reward
from hp_sampling.scoring.tool_calls import find_tool_calls
from hp_sampling.scoring.training_view import Logged, TrainerState
from hp_sampling.sequences import MAX_NEW_TOKENS, Completion, Matcher, Prompt, Request
from hp_sampling.toolbox import Toolbox

__all__ = [
    "BUILT_IN",
    "MAX_NEW_TOKENS",
    "MOST_LABELS",
    "Answer",
    "Call",
    "ChatClient",
    "Completer",
    "Completion",
    "Constraints",
    "Engine",
    "Generation",
    "Labels",
    "Layout",
    "Logged",
    "Matcher",
    "Prompt",
    "RemoteSampler",
    "Reply",
    "ReplyReader",
    "ReplyStream",
    "Request",
    "Sampler",
    "SamplingClient",
    "SamplingError",
    "Scorer",
    "ScoringError",
    "ServerError",
    "TextStream",
    "Toolbox",
    "TrainerState",
    "VllmClient",
    "accuracy",
    "can_score",
    "chrf",
    "commonest_spellings",
    "count_words",
    "exact_match",
    "find_tool_calls",
    "first_cache_bytes",
    "json_fields",
    "json_match",
    "json_valid",
    "macro_f1",
    "mean_with_interval",
    "metrics_by_record",
    "normal_label",
    "number_match",
    "suitable_metrics",
    "text_of",
    "tool_arguments_match",
    "tool_call_match",
    "tool_call_valid",
    "tool_name_match",
    "total_reward",
]
