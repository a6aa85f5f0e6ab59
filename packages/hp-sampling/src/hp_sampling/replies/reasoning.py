"""The markup around a reply's reasoning and its answer."""

from dataclasses import dataclass
from typing import NamedTuple

from hp_sampling.replies.markup import ANSWER, REASONING, finder_of, tags_in, without_end, without_start
from hp_sampling.replies.reply import Reply, Write


class Parts(NamedTuple):
    """A reply's reasoning, and the rest of it. That is None if the reasoning never ends."""

    reasoning: str
    rest: str | None


@dataclass(frozen=True)
class ReasoningMarkup:
    """What a template writes before and after reasoning.

    Attributes:
        bridge: What follows the closer, such as the header of a further message.
        may_stay_open: Whether the template puts an answer without reasoning right after the prompt's opener.
    """

    opener: str
    closer: str
    bridge: str = ""
    may_stay_open: bool = False

    @classmethod
    def probe(cls, write: Write, header: str) -> "ReasoningMarkup | None":
        """Learn a template's markup, if it has any. `header` ends the prompt that `write` answers."""
        before, found, after = write(Reply(ANSWER, REASONING)).partition(REASONING)
        between, answered, _ = after.partition(ANSWER)
        if not (found and answered and between.strip()):
            return None
        closer = next(iter(tags_in(between)), between.strip())
        if not between.strip().startswith(closer):
            closer = between.strip()
        plain = write(Reply(ANSWER)).partition(ANSWER)[0]
        bridge = without_end(between.partition(closer)[2], plain)
        if before.strip():
            return cls(before.strip(), closer, bridge)
        # The prompt has opened the reasoning. With thinking off, it has closed it too.
        is_off = closer in header and not tags_in(header.rpartition(closer)[2])
        last_line = (header.rpartition(closer)[0] if is_off else header).strip().rpartition("\n")[2]
        paired = closer.replace("/", "", 1)
        own = (tag for tag in (paired, *tags_in(last_line)[-1:]) if tag not in between + plain)
        opener = next((tag for tag in own if last_line.endswith(tag)), last_line)
        return cls(opener, closer, bridge, not is_off and closer not in plain) if opener else None

    @property
    def are_paired(self) -> bool:
        """Whether the closer ends nothing but reasoning. One such as `<|end|>` ends other parts too."""
        return self.closer.replace("/", "", 1) == self.opener

    def is_open(self, prompt: str) -> bool:
        """Return whether a reply to this prompt begins inside reasoning."""
        return prompt.rstrip().endswith(self.opener)

    def split(self, text: str, is_open: bool) -> Parts:
        """Take all reasoning out of a text. What stands before a lone closer is reasoning too."""
        opener, closer = finder_of(self.opener), finder_of(self.closer)
        first_start, first_end = opener.search(text), closer.search(text)
        if first_end and self.are_paired:
            is_open |= not first_start or first_end.start() < first_start.start()
        thoughts, rest, at = list[str](), list[str](), 0
        while True:
            if not is_open:
                if not (start := opener.search(text, at)):
                    break
                rest.append(without_start(text[at : start.start()], self.bridge if thoughts else ""))
                at = start.end()
            end = closer.search(text, at)
            thoughts.append(without_start(text[at : end.start() if end else None], self.opener).strip())
            if not end:
                return Parts("\n".join(thoughts), None)
            at, is_open = end.end(), False
        if not thoughts:
            return Parts("", text)
        last = without_start(text[at:], self.bridge)
        return Parts("\n".join(filter(None, thoughts)), "".join([*rest, last]).strip())


THINK = ReasoningMarkup("<think>", "</think>")
