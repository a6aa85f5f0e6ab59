"""Follows a growing answer, and gives only the text that no later token can change."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from hp_sampling.replies.markup import finder_of
from hp_sampling.replies.reader import ReplyReader, Tools
from hp_sampling.replies.reasoning import THINK
from hp_sampling.replies.reply import Reply

_LONGEST_MARKUP = 256  # characters


class TextStream:
    """Decodes tokens as they come. It holds back a part of a character, and what may become a stop string."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_token_ids: Collection[int], stop: Sequence[str] = ()
    ) -> None:
        self._tokenizer, self._stop_token_ids, self._stop = tokenizer, stop_token_ids, stop
        self._byte_tokens = _byte_tokens(tokenizer)
        # A token's text may depend on those before it, so the last decoded ones are decoded again.
        self._context, self._context_length, self._pending = list[int](), 0, list[int]()
        self._settled = self._held = ""

    def add(self, token_ids: Iterable[int]) -> str:
        """Take further tokens, and return all the text that is settled."""
        self._pending += [token for token in token_ids if token not in self._stop_token_ids]
        if not self._pending or self._pending[-1] in self._byte_tokens:
            return self._settled
        new = self._decode(self._context + self._pending)[self._context_length :]
        if new and not new.endswith("\ufffd"):
            self._context, self._pending = self._pending, []
            self._context_length, text = len(self._decode(self._context)), self._held + new
            end = min((_start_of(stop, text) for stop in self._stop), default=len(text))
            self._settled, self._held = self._settled + text[:end], text[end:]
        return self._settled

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids))


class ReplyStream:
    """Reads the reply to one prompt, so that each reading of its start begins the reading of the whole.

    Text that has been sent as the answer cannot become reasoning. So, unlike `ReplyReader.read`, it leaves
    what stands before a lone closing tag in the answer. With `may_revise`, `so_far` also gives reasoning that
    may yet turn out to be the answer.
    """

    def __init__(
        self, reader: ReplyReader, prompt: str, tools: Tools = (), *, may_revise: bool = False
    ) -> None:
        self._reader, self._prompt, self._tools, self._may_revise = reader, prompt, tools, may_revise
        self._prompt_end = prompt[-_LONGEST_MARKUP:]
        self.layout = layout = reader.layout(prompt, tools)
        self._tags = tags = layout.reasoning
        # Calls are read only in a whole reply, and so is a thought in tags that the template does not know.
        starts = [] if layout.call_start is None else [layout.call_start, *([] if tags else [THINK.opener])]
        self._starts = [finder_of(start) for start in starts]
        own = (tags.opener, tags.closer + tags.bridge) if tags else ()
        self._partial = _partial_markup((*own, *starts, layout.before, layout.after, *layout.control))
        self._trims = bool(tags or starts or layout.before or layout.after)
        self._opener, self._closer = (
            finder_of(tag) for tag in ((tags or THINK).opener, (tags or THINK).closer)
        )

    def so_far(self, text: str) -> Reply:
        """Return the reasoning and the content that are settled in the start of a reply."""
        text = text.rstrip()
        if partial := self._partial.search(text, max(0, len(text) - _LONGEST_MARKUP)):
            text = text[: partial.start()]
        if self.layout.needs_whole or (self._is_undecided(text) and not self._may_revise):
            return Reply()
        if self._starts:
            at = self._end_of_thought(text)
            calls = (found.start() for start in self._starts if (found := start.search(text, at)))
            text = text[: min(calls, default=None)]
        reply = self._read(text)
        return Reply(reply.content.rstrip(), reply.reasoning)

    def whole(self, text: str, *, cut: bool) -> Reply:
        """Read a reply that has ended. `cut` says that the model had not ended it."""
        if self.layout.needs_whole or self._is_undecided(text):
            return self._reader.read(text, self._prompt, self._tools, cut=cut)
        return self._read(text)

    def _is_undecided(self, text: str) -> bool:
        """Return whether the text is reasoning if a closing tag follows, and else the answer."""
        may_stay_open = self._tags and self._tags.may_stay_open and self.layout.is_open
        return bool(may_stay_open) and not self._closer.search(text)

    def _end_of_thought(self, text: str) -> int:
        if not (self._tags and (self.layout.is_open or self._opener.match(text.lstrip()))):
            return 0
        return closer.end() if (closer := self._closer.search(text)) else len(text)

    def _read(self, text: str) -> Reply:
        tags = self._tags
        if tags and not self.layout.is_open and tags.are_paired:
            first = opener.start() if (opener := self._opener.search(text)) else len(text)
            text = self._closer.sub("", text[:first]) + text[first:]
        reply = self._reader.read(text, self._prompt_end, self._tools, cut=True)
        if tags and reply.unfinished:  # What stood before the thought has been sent.
            closed = self._reader.read(text + tags.closer, self._prompt_end, self._tools, cut=True)
            reply = replace(closed, unfinished=True)
        # The reader trims an answer once markup follows it.
        return replace(reply, content=reply.content.lstrip()) if self._trims else reply


def _start_of(stop: str, text: str) -> int:
    """Return where the text holds a stop string or ends in a part of it, or else its length."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at : at + len(stop)]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


@lru_cache(4)
def _byte_tokens(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Return SentencePiece's tokens for single bytes. One bad byte changes the text of a whole run."""
    ids = (tokenizer.convert_tokens_to_ids(f"<0x{byte:02X}>") for byte in range(256))
    return frozenset(one for one in ids if isinstance(one, int) and one != tokenizer.unk_token_id)


@lru_cache(100)
def _partial_markup(markups: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern for the start of any of these at the end of a text, whatever its spacing."""
    spelled = ([re.escape(letter) for letter in "".join(markup.split())] for markup in markups)
    starts = [one[0] + "".join(rf"\s*+(?:{letter}|\Z)" for letter in one[1:]) for one in spelled if one]
    return re.compile(f"(?:{'|'.join(starts) or '(?!)'})\\Z")
