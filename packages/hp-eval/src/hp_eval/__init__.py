"""Asks a model a data set's records as it was trained, reads its replies, and scores them."""

from hp_eval.answers import (
    Line,
    as_line,
    first_metric,
    for_report,
    image_files,
    outcome,
    paired,
    read_lines,
    scores_of,
    summarize,
    write_lines,
)
from hp_eval.console import aligned, note_missing_answers, print_labels, print_worst, score_table
from hp_eval.endpoint import Endpoint
from hp_eval.episodes import Episode, Player, Segment, Turn
from hp_eval.evaluation_set import EvaluationSet, questions_of
from hp_eval.graders import LocalGrader, RewardModel, ServedGrader
from hp_eval.judge import WIN_RATE, Judge
from hp_eval.progress import ProgressMeter
from hp_eval.prompt_format import MediaPrompt, PromptFormat, PromptLike
from hp_eval.questions import (
    EPISODE_ARGUMENTS,
    Question,
    as_messages,
    check_scorer,
    column_names,
    columns_of,
    has_turns,
)
from hp_eval.ranking import against_length, pair_scores
from hp_eval.streaming import ReplyPrinter
from hp_eval.token_limit import token_limit
from hp_eval.weighted import WeightedScorer

__all__ = [
    "EPISODE_ARGUMENTS",
    "WIN_RATE",
    "Endpoint",
    "Episode",
    "EvaluationSet",
    "Judge",
    "Line",
    "LocalGrader",
    "MediaPrompt",
    "Player",
    "ProgressMeter",
    "PromptFormat",
    "PromptLike",
    "Question",
    "ReplyPrinter",
    "RewardModel",
    "Segment",
    "ServedGrader",
    "Turn",
    "WeightedScorer",
    "against_length",
    "aligned",
    "as_line",
    "as_messages",
    "check_scorer",
    "column_names",
    "columns_of",
    "first_metric",
    "for_report",
    "has_turns",
    "image_files",
    "note_missing_answers",
    "outcome",
    "pair_scores",
    "paired",
    "print_labels",
    "print_worst",
    "questions_of",
    "read_lines",
    "score_table",
    "scores_of",
    "summarize",
    "token_limit",
    "write_lines",
]
