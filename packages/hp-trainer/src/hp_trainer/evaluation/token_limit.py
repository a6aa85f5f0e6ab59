"""How many tokens an answer may have, where the user has not said."""

from collections.abc import Sequence

from hp_sampling import MAX_NEW_TOKENS
from hp_trainer.config.schema import Config
from hp_trainer.evaluation.questions import Question

_FACTOR, _MARGIN = 2, 16  # A right answer may be spaced otherwise, or stand in a fence or in quotes.
FOR_REASONING = 1024  # further tokens for an answer that turns out to reason


def is_chosen(config: Config) -> bool:
    """Return whether hp chooses the limit. A method that samples is scored as it was trained."""
    return "max_new_tokens" not in config.generation.model_fields_set and not config.needs.sampling


def token_limit(questions: Sequence[Question], config: Config, *, open_ended: bool) -> int:
    """Return the limit for these questions.

    With `open_ended`, a right answer may be much longer than its reference, as a worked solution is.
    """
    default, answered = (
        config.generation.max_new_tokens,
        [one for one in questions if one.written is not None],
    )
    if not (is_chosen(config) and answered):
        return default
    prompter = answered[0].prompter

    def length(text: str | None) -> int:
        return len(prompter.tokenizer.encode(text or "", add_special_tokens=False, verbose=False))

    def text_of(question: Question) -> str:
        return (question.record.answer.reasoning if question.record.answer else "") + (question.written or "")

    longest = max(answered, key=lambda question: length(text_of(question)))
    needed = max(length(text_of(longest)), length(prompter.reply_text(longest.record)))
    least = default if open_ended or len(answered) < len(questions) else 0
    return min(max(_FACTOR * needed + _MARGIN, least), MAX_NEW_TOKENS - FOR_REASONING)
