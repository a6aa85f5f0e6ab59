"""Finds where each assistant turn lies in the text that a chat template gives.

Many templates are not prefix-stable, so the length of a partial rendering says nothing about the whole. Each
turn is rendered as the last one, which shows what to learn, and then found again in the whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from hp_data.schema import Chat, Record
from hp_data.templates.boundaries import Ending, Start, any_of, find_endings, find_start
from hp_data.templates.dialects import Dialect
from hp_data.templates.dropped import DropCheck, dropped
from hp_data.templates.markers import Mask, TurnMarkers, all_text, masked_places
from hp_data.templates.rendering import PROBE_TOOL, Renderer, TemplateError, mark
from hp_data.templates.thoughts import THINK

THINKING_SWITCHES = ("enable_thinking", "thinking")


class Span(NamedTuple):
    """An assistant turn's characters, from the end of the generation prompt through its end token."""

    start: int
    end: int
    turn: int


class Splice(NamedTuple):
    """The way to join the served prompt to a last turn that the template writes after something else.

    The text is the prompt, and then the template's own from `start` on. With `around_reasoning`, the template
    gets the turn without its reasoning, which is written after the prompt, between those two texts.
    """

    start: int
    around_reasoning: tuple[str, str] | None = None
    bridge: str = ""  # stands between the prompt and a turn without reasoning


@dataclass
class Rendering:
    """A rendered conversation, with the spans of the turns that are learned from it."""

    text: str
    turns: int  # how many messages it holds
    spans: list[Span] = field(default_factory=list)
    closing: str = ""  # the text to append, where the template leaves the last turn open
    splice: Splice | None = None
    cut: int = 0  # how many characters of the template's own were removed after an open last turn
    off_prompt: tuple[str, str] | None = None  # a served prompt, and the other text that its answer follows
    quoted: list[int] = field(default_factory=list)  # a place inside each turn marker that a message spells


class TurnFinder:
    """Renders conversations and finds their assistant turns, for one template.

    With `old_rules`, which are DataConfig's, an answer may follow other text than its served prompt, and a
    turn marker in a message is that marker.
    """

    def __init__(self, render: Renderer, stop_token_ids: Sequence[int], *, old_rules: bool = False) -> None:
        self._dialect, self._old_rules = Dialect(render), old_rules
        self._find_start = partial(find_start, old_rules=old_rules)
        self._tags = self._dialect.tags or THINK
        self._drops = DropCheck(self._tags)
        self._without_tools = self._with_tools = find_endings(self._dialect.renderer((), {}), stop_token_ids)
        if "tool_use" in render.templates or not render.attempt([{"role": "user", "content": "Hi"}]):
            self._with_tools = find_endings(self._dialect.renderer((PROBE_TOOL,), {}), stop_token_ids)
        ends = {t for e in (*self._without_tools, *self._with_tools) for t in (e.token, e.earlier) if t}
        self._end_tokens = any_of(ends)
        self.markers = TurnMarkers(self._dialect, ends)
        self._mask = Mask(ends) if old_rules else self.markers.mask

    @property
    def has_reasoning_tags(self) -> bool:
        return self._dialect.tags is not None

    def renderings(self, record: Record, learned: Sequence[int], *, to_the_end: bool) -> list[Rendering]:
        """Return a shorter rendering for each turn that the whole one rewrites, and then the whole.

        `learned` holds the indices of the turns to find. `to_the_end` says that the turns after the last
        answer are learned too.
        """
        real = self._dialect.renderer(record.tools, record.template_kwargs)
        real_chat = self._dialect.chat(record.messages, real)
        render, chat = real, real_chat
        # The run's own variables are part of the template.
        kwargs = real.kwargs if self._old_rules else record.template_kwargs
        written = all_text(chat, record.tools, kwargs)
        if not self._old_rules:
            self.markers.refuse_plain(written)
        # A turn marker inside a message must not end it: search a copy in which it is masked.
        if self._mask.applies_to(written):
            render = self._dialect.renderer(self._mask(record.tools), self._mask(kwargs))
            chat = self._mask(chat)
        hidden, prompt_only = self._check_turns(render, chat, to_the_end=to_the_end)
        first_thought = next((at for at, message in enumerate(chat) if self._reasons(message)), len(chat))
        last_question = max((at for at, message in enumerate(chat) if message["role"] == "user"), default=0)

        found = [Rendering(render(chat), len(chat))]
        for turn in reversed(learned):
            prompt = render.attempt(chat[:turn], prompt=True) if turn else ""
            alone = found[0] if turn == len(chat) - 1 else Rendering(render(chat[: turn + 1]), turn + 1)
            start = self._last_start(render, chat[: turn + 1], alone, prompt, hidden=turn in hidden)
            # A rendering may move the system message. It must not lose it, reasoning or the list of tools.
            may_lose = (
                turn in prompt_only or first_thought < turn or (bool(render.tools) and turn < last_question)
            )
            loses = turn in prompt_only or (may_lose and start.after_header)
            if loses and self._old_rules and not alone.text.startswith(prompt):
                start = self._join(render, chat[: turn + 1], alone, prompt, Splice(start.at))
            if prompt and not self._old_rules and alone.text[: start.at] != prompt:
                start = self._move_after_prompt(render, chat[: turn + 1], alone, prompt, start)
            after_text, after_calls = self._with_tools if render.tools else self._without_tools
            ending = after_calls if "tool_calls" in chat[turn] else after_text
            holder, span = alone, self._last_turn(chat[turn], ending, alone, start.at)
            said = (alone.text + alone.closing)[span.start : span.end]
            exact = may_lose or self._ends_on_tag(prompt) or not self._old_rules
            exact = exact and alone.text.startswith(prompt)
            for longer in found if alone is not found[0] else ():
                if (exact or longer.splice) and not longer.text.startswith(prompt):
                    continue
                there = self._find_start(render, chat[: longer.turns], longer.text, turn, prompt)
                if there is None or (start.after_header and not there.after_header):
                    continue
                if end := self._earlier_end(chat[turn], ending, longer.text, there.at, said):
                    holder, span = longer, Span(there.at, end, turn)
                    break
            holder.spans.insert(0, span)
            if holder is alone and alone is not found[0]:
                found.append(alone)
            if prompt and not (span.start == len(prompt) and holder.text.startswith(prompt)):
                holder.off_prompt = (prompt, holder.text[: span.start])
        if chat is not real_chat:
            for rendering in found:
                self._unmask(rendering, real, real_chat[: rendering.turns])
        return found[::-1]

    def reply(self, record: Record) -> str:
        """Return what the template writes for the last turn, between its prompt and its end token."""
        rendering = self.renderings(record, [len(record.prompt)], to_the_end=False)[-1]
        said = (rendering.text + rendering.closing)[rendering.spans[0].start : rendering.spans[0].end]
        return said[: [*self._end_tokens.finditer(said)][-1].start()]

    def _check_turns(self, render: Renderer, chat: Chat, *, to_the_end: bool) -> tuple[set[int], set[int]]:
        """Refuse what the template drops, unless a splice can restore it.

        Returns the turns whose reasoning it leaves out, and those that lose what their prompt shows.
        """
        # A template may drop what earlier turns said, so each is checked where it comes last.
        lasts = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
        lasts += [len(chat) - 1] if to_the_end and chat[-1]["role"] != "assistant" else []
        hidden, prompt_only = set(), set()
        for before, turn in zip([-1, *lasts], lasts, strict=False):
            is_answer = chat[turn]["role"] == "assistant"
            for piece in self._drops(render, chat[: turn + 1], since=before + 1):
                if piece == _reasoning_of(turn) and self._dialect.tags and self._reasons(chat[turn]):
                    hidden.add(turn)
                elif (
                    is_answer and turn and self._drops.in_prompt(piece, render, chat[:turn], since=before + 1)
                ):
                    prompt_only.add(turn)
                else:
                    raise dropped(piece)
        return hidden, prompt_only

    def _last_start(
        self, render: Renderer, chat: Chat, rendering: Rendering, prompt: str, *, hidden: bool
    ) -> Start:
        """Return the start of a rendering's last turn, having joined it to its prompt if that is needed."""
        tags, turn = self._tags, len(chat) - 1
        thought = tags.thought(chat[turn])
        if hidden and (not prompt or tags.closed(prompt) or self._thinking_is_off(render, chat, prompt)):
            raise dropped(_reasoning_of(turn))
        if thought and (hidden or (tags.left_open(prompt) and not rendering.text.startswith(prompt))):
            bare = self._without_reasoning(chat)
            text = render(bare)
            at = _found(self._find_start(render, bare, text, turn, prompt), turn).at
            opening = "" if tags.left_open(prompt) else thought.opening
            splice = Splice(at, (opening, thought.closing))
            if empty := tags.empty_thought(text, at):
                splice = Splice(max(at, empty.end(1)), (opening and (empty[1] or tags.opener), ""))
            return self._join(render, chat, rendering, prompt, splice)
        start = _found(self._find_start(render, chat, rendering.text, turn, prompt), turn)
        reasons = thought and (thought.text or self._old_rules)
        if reasons or start.after_header or not tags.closed(prompt):
            return start
        empty = tags.empty_thought(rendering.text, start.at)
        at = start.at if empty is None else empty.end(2) if prompt[-1].isspace() else empty.start(2)
        return self._join(render, chat, rendering, prompt, Splice(at))

    def _move_after_prompt(
        self, render: Renderer, chat: Chat, rendering: Rendering, prompt: str, start: Start
    ) -> Start:
        """Put the last turn, which the template writes after other text, after the served prompt."""
        tags, turn, splice = self._tags, len(chat) - 1, Splice(start.at)
        thought = tags.thought(chat[turn])
        if start.after_header:  # only earlier text differs
            return self._join(render, chat, rendering, prompt, splice)
        if tags.left_open(prompt):
            if empty := tags.empty_thought(rendering.text, start.at):
                splice = Splice(max(start.at, empty.end(1)))
            elif not thought:  # An answer in a thought that never ends would be taken for reasoning.
                splice = Splice(start.at, bridge=tags.closing_after(prompt))
        elif thought and tags.closed(prompt):
            raise TemplateError(
                f"turn {turn + 1} (assistant) has reasoning, and the served prompt turns thinking off."
            )
        elif self._begins_plain_answer(render, chat[:turn], prompt):
            raise TemplateError(
                f"the served prompt begins a plain answer, and the chat template writes turn {turn + 1} "
                "(assistant) in another way."
            )
        return self._join(render, chat, rendering, prompt, splice)

    def _begins_plain_answer(self, render: Renderer, history: Chat, prompt: str) -> bool:
        """Return whether an answer of text alone would stand right after the generation prompt."""
        plain = render.attempt([*history, {"role": "assistant", "content": mark("a")}])
        return plain.startswith(prompt + mark("a")) and prompt != render.attempt(history)

    def _join(self, render: Renderer, chat: Chat, rendering: Rendering, prompt: str, splice: Splice) -> Start:
        """Give a rendering the spliced text, and return the start of its last turn."""
        rendering.splice, rendering.text = splice, prompt + self._after_prompt(render, chat, splice)
        return Start(len(prompt), after_header=True)

    def _after_prompt(self, render: Renderer, chat: Chat, splice: Splice) -> str:
        if splice.around_reasoning and (thought := self._tags.thought(chat[-1])):
            opening, closing = splice.around_reasoning
            return opening + thought.text + closing + render(self._without_reasoning(chat))[splice.start :]
        return splice.bridge + render(chat)[splice.start :]

    def _without_reasoning(self, chat: Chat) -> Chat:
        """Return the conversation with no reasoning in its last turn."""
        thought = self._tags.thought(chat[-1])
        bare = {key: value for key, value in chat[-1].items() if key != "reasoning_content"}
        return [*chat[:-1], bare | {"content": thought.answer}] if thought else chat

    def _thinking_is_off(self, render: Renderer, chat: Chat, prompt: str) -> bool:
        """Return whether serving would give another prompt if it were asked to think."""
        if self._tags.left_open(prompt):
            return False
        asked = self._dialect.renderer(
            render.tools, {**render.kwargs} | dict.fromkeys(THINKING_SWITCHES, True)
        )
        return asked.attempt(chat[:-1], prompt=True) not in ("", prompt)

    def _reasons(self, message: dict[str, Any]) -> bool:
        return message["role"] == "assistant" and self._tags.thought(message) is not None

    def _ends_on_tag(self, prompt: str) -> bool:
        return self._tags.left_open(prompt) or self._tags.closed(prompt)

    def _last_turn(self, message: dict[str, Any], ending: Ending, rendering: Rendering, start: int) -> Span:
        """Return the span of a rendering's last message, closing it if the template leaves it open."""
        turn = rendering.turns - 1
        trailer = rendering.text.rfind(ending.trailer, start) if ending.trailer else -1
        own = rendering.text[start:] if trailer < 0 else rendering.text[start:trailer]
        if ending.token not in own:
            rendering.cut = len(rendering.text) - start - len(own)
            rendering.text, rendering.closing = rendering.text[:start] + own, ending.closing
        # A turn may hold its end token more than once, as after its text and after each call.
        before = (own + rendering.closing).rsplit(ending.token, 1 + ending.surplus)[0]
        span = Span(start, start + len(before) + len(ending.token), turn)
        self._drops.check_answer(message, turn, rendering.text, span.start, span.end)
        return span

    def _earlier_end(
        self, message: dict[str, Any], ending: Ending, text: str, start: int, own: str
    ) -> int | None:
        """Return the turn's end in a longer rendering, if that keeps its whole text and its end token."""
        forms = [own, own.removesuffix(ending.token) + ending.earlier] if ending.earlier else [own]
        for form in forms:
            if text.startswith(form, start):
                return start + len(form)
        # The last turn alone may get more, such as an empty thinking block.
        end = self._end_tokens.search(text, start)
        if end is None or "reasoning_content" in message:
            return None
        shown = text[start : end.end()]
        said = [
            message["content"].strip(),
            *(call["function"]["name"] for call in message.get("tool_calls", ())),
        ]
        if any(form.endswith(shown.lstrip()) for form in forms) and all(part in shown for part in said):
            return end.end()
        return None

    def _unmask(self, rendering: Rendering, render: Renderer, chat: Chat) -> None:
        if rendering.splice:
            text = render(chat[:-1], prompt=True) + self._after_prompt(render, chat, rendering.splice)
        else:
            text = render(chat)
        text = text[: len(text) - rendering.cut]
        quoted = masked_places(text, rendering.text)
        rendering.text, rendering.quoted = text, [] if self._old_rules else quoted


def _reasoning_of(turn: int) -> str:
    return f"the reasoning of turn {turn + 1} (assistant)"


def _found(start: Start | None, turn: int) -> Start:
    if start is None:
        raise TemplateError(f"the start of turn {turn + 1} cannot be found in what the chat template gives.")
    return start
