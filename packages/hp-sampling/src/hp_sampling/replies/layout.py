"""Where a template puts its markup in the reply to one prompt."""

from dataclasses import dataclass

from hp_sampling.replies.reasoning import ReasoningMarkup


@dataclass(frozen=True)
class Layout:
    """The markup that a constraint must leave room for, and that a stream must hold back.

    Attributes:
        is_open: Whether the prompt has opened the reasoning.
        is_closed: Whether it has closed it, as when thinking is off.
        before: What stands before the answer; `after` follows it.
        call_start: The text by which a call begins, if calls are read. If it is empty, any text may be one.
        around_arguments: The text before and after a call's arguments, if those are JSON. `NAME` stands for
            the function.
        control: The template's control tokens, which are no part of an answer.
        needs_whole: Whether only the tokenizer's own parser can read the reply, once it has ended.
    """

    reasoning: ReasoningMarkup | None = None
    is_open: bool = False
    is_closed: bool = False
    before: str = ""
    after: str = ""
    call_start: str | None = None
    around_arguments: tuple[str, str] | None = None
    control: tuple[str, ...] = ()
    needs_whole: bool = False
