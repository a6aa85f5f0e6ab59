"""An episode's tokens. What the model has drawn stays as it was drawn, while the history keeps it."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from hp_eval import Episode, MediaPrompt
from hp_sampling import Completion, Prompt, Reply, Request


class _Turn(NamedTuple):
    rendered: Prompt  # its prompt, as the template and the tokenizer give it
    completion: Completion
    read: Callable[[str], Reply] | None  # for a turn of a chat


class Transcript:
    """`like` has the settings of the episode's requests, and its seed. No sequence grows past `context`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_token_ids: Collection[int], like: Request, context: int
    ) -> None:
        self._tokenizer, self._stops, self._like, self.context = tokenizer, stop_token_ids, like, context
        self._turns, self._asked = list[_Turn](), Counter[tuple[int, ...]]()
        self._calls = count(1)

    def next_call_id(self) -> str:
        """A template may show it, so it is not random. Mistral's ask for nine characters."""
        return f"call{next(self._calls):05}"

    def request(self, rendered: Prompt, asked: Request | None = None) -> Request | None:
        """Return the request for the turn after this prompt, or None if the context has no room for one.

        Of an agent's own request, all stays but how its tokens are drawn.
        """
        like, asked = self._like, asked or self._like
        ids = next(
            filter(None, (self._after(turn, rendered) for turn in reversed(self._turns))), rendered.token_ids
        )
        if (room := self.context - len(ids)) < 1:
            return None
        first = self._asked[tuple(ids)]
        self._asked[tuple(ids)] += asked.n
        limit = min(asked.max_new_tokens, like.max_new_tokens, room)
        drawing: dict[str, Any] = {"temperature": like.temperature, "top_p": like.top_p, "seed": like.seed}
        prompt = Prompt(ids)
        if rendered.inputs:
            assert isinstance(rendered, MediaPrompt)  # Else its images could not be trained on.
            prompt = MediaPrompt.of(ids, rendered.media, rendered.reader)
        return replace(asked, prompt=prompt, max_new_tokens=limit, first=first, **drawing)

    def add(self, rendered: Prompt, completion: Completion, read: Callable[[str], Reply] | None) -> None:
        self._turns.append(_Turn(rendered, completion, read))

    def episode(self, *, is_cut: bool, **fields: Any) -> Episode:
        """Return the episode so far. `is_cut` says that a limit on the whole of it has ended it."""
        media = [
            turn.rendered.media if isinstance(turn.rendered, MediaPrompt) else () for turn in self._turns
        ]
        episode = Episode.of([turn.completion for turn in self._turns], media=media, **fields)
        return replace(episode, finish_reason="length") if is_cut else episode

    def _after(self, turn: _Turn, later: Prompt) -> list[int] | None:
        """Return a turn's own tokens with what follows it in a later prompt, if that still holds the turn.

        The template may spell the reply otherwise, as with other spaces in a call, but must say the same.
        """
        rendered = later.token_ids
        ends = [at for at, token in enumerate(rendered) if token in self._stops]
        earlier = sum(token in self._stops for token in turn.rendered.token_ids)
        if not turn.read or len(ends) <= earlier:
            return None
        end, own = ends[earlier], turn.completion.token_ids
        if isinstance(later, MediaPrompt) and not later.reader.feature_tokens.isdisjoint(own):
            return None  # It would be taken for a part of an image.
        has_end = own[-1] in self._stops
        before, through, drawn = (
            str(self._tokenizer.decode(list(ids)))
            for ids in (turn.rendered.token_ids, rendered[:end], own[:-1] if has_end else own)
        )
        if not through.startswith(before) or _said(turn.read(through[len(before) :])) != _said(
            turn.read(drawn)
        ):
            return None
        return [*turn.completion.prompt_ids, *own, *rendered[end + has_end :]]


def _said(reply: Reply) -> object:
    return reply.content.strip(), reply.reasoning.strip(), reply.calls, reply.broken_call.strip()
