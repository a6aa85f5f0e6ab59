"""How many tokens an answer may have, where the user has not said."""

from collections.abc import Sequence

from hp_eval.questions import Question
from hp_sampling import MAX_NEW_TOKENS

_FACTOR, _MARGIN = 2, 16  # A right answer may be spaced otherwise, or stand in a fence or in quotes.
_DEFAULT = 512
FOR_REASONING = 1024  # further tokens for an answer that turns out to reason


def token_limit(questions: Sequence[Question], given: int | None, *, open_ended: bool) -> int:
    """Return the limit for these questions, unless one is `given`.

    With `open_ended`, a right answer may be much longer than its reference, as a worked solution is.
    """
    answered = [one for one in questions if one.written is not None]
    if given or not answered:
        return given or _DEFAULT
    prompt_format = answered[0].prompt_format

    def length(text: str | None) -> int:
        return len(prompt_format.tokenizer.encode(text or "", add_special_tokens=False, verbose=False))

    def text_of(question: Question) -> str:
        return (question.record.answer.reasoning if question.record.answer else "") + (question.written or "")

    longest = max(answered, key=lambda question: length(text_of(question)))
    needed = max(length(text_of(longest)), length(prompt_format.reply_text(longest.record)))
    least = _DEFAULT if open_ended or len(answered) < len(questions) else 0
    return min(max(_FACTOR * needed + _MARGIN, least), MAX_NEW_TOKENS - FOR_REASONING)
