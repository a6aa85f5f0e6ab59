"""Asks a model a data set's records as it was trained, reads its replies, and scores them."""

from hp_eval.answers import (
    Line,
    as_line,
    for_report,
    outcome,
    read_lines,
    scores_of,
    signs_of,
    summarize,
    write_lines,
)
from hp_eval.console import note_missing_answers, print_worst, score_table
from hp_eval.endpoint import Endpoint
from hp_eval.evaluation_set import EvaluationSet, questions_of
from hp_eval.progress import ProgressMeter
from hp_eval.prompt_format import PromptFormat, PromptLike
from hp_eval.questions import Question, as_messages, check_scorer, column_names, columns_of, has_turns
from hp_eval.streaming import ReplyPrinter
from hp_eval.token_limit import token_limit
from hp_eval.weighted import WeightedScorer

__all__ = [
    "Endpoint",
    "EvaluationSet",
    "Line",
    "ProgressMeter",
    "PromptFormat",
    "PromptLike",
    "Question",
    "ReplyPrinter",
    "WeightedScorer",
    "as_line",
    "as_messages",
    "check_scorer",
    "column_names",
    "columns_of",
    "for_report",
    "has_turns",
    "note_missing_answers",
    "outcome",
    "print_worst",
    "questions_of",
    "read_lines",
    "score_table",
    "scores_of",
    "signs_of",
    "summarize",
    "token_limit",
    "write_lines",
]
