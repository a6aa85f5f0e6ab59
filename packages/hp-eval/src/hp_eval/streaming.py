"""Prints a reply as it is generated: the answer on stdout, and the reasoning on stderr."""

import sys
from collections.abc import Collection

from hp_base import printable, say
from hp_eval.questions import Question
from hp_sampling import Completion, Reply


class ReplyPrinter:
    """It holds back the end of the text while that may yet turn out to be the template's markup."""

    def __init__(self, question: Question, stop_token_ids: Collection[int]) -> None:
        self._question, self._stops, self._tokens = question, stop_token_ids, list[int]()
        self._held = question.prompt_format.reader(question.record).longest_markup
        self._reasoning = self._answer = ""

    def add(self, token: int) -> None:
        if token in self._stops:
            return
        self._tokens.append(token)
        # A character may take several tokens.
        text = str(self._question.prompt_format.tokenizer.decode(self._tokens)).rstrip("\ufffd")
        so_far = self._question.read(
            Completion(text, [], [], "length", list(self._question.prompt.token_ids))
        )
        end = -self._held or None
        reasoning = so_far.reasoning[:end] if so_far.unfinished else so_far.reasoning
        self._print(reasoning, so_far.content[:end].strip())

    def finish(self, reply: Reply) -> None:
        self._print(reply.reasoning, reply.text.strip())
        if self._reasoning and not self._answer:
            print(file=sys.stderr)
        say("")

    def _print(self, reasoning: str, answer: str) -> None:
        if len(reasoning) > len(self._reasoning) and not self._answer:
            start = "" if self._reasoning else "reasoning: "
            print(start + printable(reasoning[len(self._reasoning) :]), end="", file=sys.stderr, flush=True)
            self._reasoning = reasoning
        if answer and not self._answer and self._reasoning:
            print(file=sys.stderr, flush=True)
        if answer.startswith(self._answer):
            say(answer[len(self._answer) :], end="")
            self._answer = answer
        elif not self._answer.startswith(answer):  # What was printed has turned out to be reasoning.
            say(f"\n{answer}", end="")
            self._answer = answer
