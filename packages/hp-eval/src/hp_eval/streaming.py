"""Prints a reply as it is generated: the answer on stdout, and the reasoning on stderr."""

import sys
from collections.abc import Collection

from hp_base import printable, say
from hp_eval.questions import Question
from hp_sampling import Reply, ReplyStream, TextStream


class ReplyPrinter:
    """It holds back the end of the text while that may yet turn out to be the template's markup."""

    def __init__(self, question: Question, stop_token_ids: Collection[int]) -> None:
        prompt_format, record = question.prompt_format, question.record
        prompt = str(prompt_format.tokenizer.decode(list(question.prompt.token_ids)))
        self._text = TextStream(prompt_format.tokenizer, stop_token_ids)
        self._replies = ReplyStream(prompt_format.reader(record), prompt, record.tools, may_revise=True)
        self._reasoning = self._answer = ""

    def add(self, token: int) -> None:
        so_far = self._replies.so_far(self._text.add([token]))
        self._print(so_far.reasoning, so_far.content.strip())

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
