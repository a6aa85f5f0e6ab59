"""Recognizes a row's shape (OpenAI messages, ShareGPT, Alpaca and others) by its columns."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from hp_data.config import DataConfig
from hp_data.errors import PreferenceData, RecordError, UnreadMedia, Unsettled, setting
from hp_data.parsing import pairs, preferences, unknown
from hp_data.parsing.fields import Fields, as_data, as_text, keys_of, maybe_data
from hp_data.parsing.logs import REQUESTS, reply_turns, with_request_unwrapped
from hp_data.parsing.mapping import ColumnMap
from hp_data.parsing.pairs import CHOICES, FACTS_AFTER, FACTS_BEFORE, ID_COLUMNS, joined
from hp_data.parsing.parts import place_media, plain_text
from hp_data.parsing.tools import parse_tools
from hp_data.parsing.turns import REASONING, are_turns, is_turn, parse_turns
from hp_data.parsing.unused import Said, is_bookkeeping, refuse_bad_label, refuse_lost_content, unused_fields
from hp_data.schema import Message, Origin, Record
from hp_data.sources.files import suffix_of

_CONVERSATIONS = {"messages": "messages", "conversations": "ShareGPT", "conversation": "messages"}
TURN_COLUMNS = (*_CONVERSATIONS, "contents")
ANSWERS = ("output", "response", "completion", "answer")
# Each entry has a shape's name, its column for the user's turn, and those for the answer.
_PAIRS = (
    ("Alpaca", "instruction", ANSWERS),
    ("prompt/completion", "prompt", ("completion", *ANSWERS)),
    ("question/answer", "question", ("answer", *ANSWERS)),
    ("question/answer", "query", ANSWERS),
    ("user/assistant", "user", ("assistant",)),
    ("input/output", "input", ANSWERS),
)
# These count only in a row that has none of the shapes above, and no `text`.
_RARER_PROMPTS = ("problem", "inputs", "input_text", "text_input", "human")
_RARER_ANSWERS = ("solution", "answers", "answerkey", "targets", "target", "output_text", "assistant")
PROMPTS = (*(column for _, column, _ in _PAIRS), *_RARER_PROMPTS)
_REPLIES = (*ANSWERS, "modeloutput", "response_body", "choices", "candidates", "result", "message", "content")
_SYSTEM = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig")
_REASONING = (*REASONING, "cot", "complex_cot", "chain_of_thought", "rationale", "reasoning_trace")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_TO_READ_MEDIA = ", or use hp-vlm-sft, or hp-post-train with a vision-language model and data.media=true"
_LEADING_THOUGHT = re.compile(r"\A\s*<think>.*?</think>\s*", re.S)
_PARTS_IN_TEXT = re.compile(r"""\s*(\[\s*\{\s*["'](type|text)|\{\s*["'](parts|role))["']\s*:""")


class Found(NamedTuple):
    """Holds a row's shape and content. A pair also has the columns of its prompt and of its answer."""

    shape: str
    content: list[Message] | str
    prompt: tuple[str, ...] = ()
    answer: str = ""
    prefill: str = ""

    @property
    def turns(self) -> list[Message]:
        """A copy of the turns, of which plain text has none."""
        return [] if isinstance(self.content, str) else list(self.content)


class RecordParser:
    """Finds each row's shape from its columns, or applies `data.columns`, and builds its Record.

    A row may hold both text and token ids. The text is used, unless `prefer_token_ids` is set. A column that
    may hold content or a verdict, and is not used, is refused, unless `to_learn` is false.
    """

    def __init__(
        self,
        config: DataConfig,
        *,
        prefer_token_ids: bool = False,
        to_learn: bool = True,
        takes_media: bool = False,
    ) -> None:
        self._columns = ColumnMap(config.columns, prompt_alone=config.learn_from != "answers" or not to_learn)
        self._system, self._old_rules, self._is_trained_on = config.system, config.old_rules, to_learn
        self._takes_media, self._prefer_token_ids = takes_media or config.media is not None, prefer_token_ids
        self._strips_reasoning = config.strip_reasoning
        self._needs_pairs = to_learn and config.learn_from == "pairs"
        self._ignored, self._to_learn = tuple(config.ignore_columns), to_learn
        self.ignored_columns = frozenset(name.strip().lower() for name in self._ignored)
        usual = (*_CONVERSATIONS, *PROMPTS, *ANSWERS, *FACTS_AFTER[:2], *_SYSTEM, "assistant", "solution")
        others = ("history", "tools", "text", "contents", "chosen", "rejected", *ID_COLUMNS)
        self.known_columns = frozenset((*usual, *others, *self._columns.columns()))
        # What a file gives beside its list of records counts for each of them.
        self.shared_columns = self.known_columns.union(FACTS_BEFORE, CHOICES, _TOOLS, REQUESTS)

    def parse(self, row: Any, origin: Origin, noted: Collection[str] = ()) -> Record:
        """Return a row's Record. A bad row raises RecordError, and one that needs a setting DataError.

        `noted` names columns that need no decision, such as those that a filter has seen.
        """
        if isinstance(row, RecordError):
            raise row
        if isinstance(row, str) and not (self._to_learn or self._old_rules):
            row = {"prompt": row}
        if isinstance(row, list):
            unnamed = row and not any(isinstance(cell, dict) for cell in row)
            row = {str(index): cell for index, cell in enumerate(row)} if unnamed else {"messages": row}
        if not isinstance(row, dict):
            raise RecordError('the record is not an object.\nWrite {"messages": [...]} or {"text": "..."}.')
        mapped = bool(self._columns.first("user", "messages", "text"))
        cells = row if mapped else with_request_unwrapped(row)
        fields = Fields(cells, self.ignored_columns, old_rules=self._old_rules)
        try:
            record = self._record(fields, origin, {name.lower() for name in noted}, mapped)
        except unknown.UnknownShape as error:
            if suffix_of(origin.file) != ".txt":
                raise
            cause = str(error).partition("\n")[0]
            raise RecordError(
                f"{cause}\nIf the file is plain text and no table, set data.text_unit=line\n"
                "If it is a table, give it a header, and map that with data.columns."
            ) from None
        except Unsettled as error:
            place = f"{origin}: " if origin.line or origin.row else ""
            raise error.raised_as(f"{place}{error}") from None
        unused = (*unused_fields(fields), *(name for name in noted if name.lower() not in fields.names))
        columns = {} if self._to_learn else row
        record = _without_reasoning(record) if self._strips_reasoning else record
        return replace(record, unused_columns=unused, warnings=tuple(fields.warnings), columns=columns)

    def _record(self, fields: Fields, origin: Origin, noted: set[str], mapped: bool) -> Record:
        if self._is_token_ids(fields, mapped):
            prompt, completion = (pairs.parse_token_ids(fields.take(name), name) for name in ID_COLUMNS)
            return Record(origin, "token ids", prompt_ids=prompt, completion_ids=completion)
        found = self._content(fields)
        if not (self._to_learn or fields.old_rules) and _ends_on_a_blank_answer(found.turns):
            found = found._replace(content=found.turns[:-1])  # It is no reference.
        record = Record(origin, found.shape, prefill=found.prefill)
        if not isinstance(found.content, str):
            record = self._conversation(found.content, fields, record, mapped)
        elif self._takes_media and (media := fields.find(*_MEDIA)):
            raise RecordError(f"the record has {media} beside plain text.\nMake it a question and an answer.")
        else:
            record = replace(record, text=found.content)
        if self._to_learn and record.label is not False:
            said = Said(record.messages if record.text is None else record.text)
            settled = {*noted, *self.ignored_columns, *ID_COLUMNS}
            if record.text is None:
                refuse_bad_label(fields, said, settled, self._ignored)
            if not mapped:
                refuse_lost_content(fields, said, settled, self._ignored, found.prompt, found.answer)
        return record

    def _content(self, fields: Fields) -> Found:
        if self._to_learn or self._has_answer(fields):
            return self._shape(fields)
        unread = dict(fields.unread)
        try:
            return self._shape(fields)
        except RecordError:
            fields.unread = unread
            if question := self._question_alone(fields):
                return question
            if fields.values and not any(map(fields.holds, fields.values)):
                raise RecordError("the record is empty.\nWrite a prompt in, or leave it out.") from None
            raise

    def _shape(self, fields: Fields) -> Found:
        """Return the content as `data.columns` maps it, or else in the first known shape that fits."""
        if "user" in self._columns and not self._columns.first("assistant", "chosen"):
            raise Unsettled("data.columns maps user, and no answer.\nMap assistant too.")
        return self._mapped(fields) or self._detected(fields)

    def _has_answer(self, fields: Fields) -> bool:
        """Return whether a row has an answer. One that cannot be read is a fault, and no question alone."""
        if role := self._columns.first("assistant", "chosen"):
            return self._columns.has_cell(fields, role)
        return "user" not in self._columns and bool(fields.find(*ANSWERS, *_RARER_ANSWERS, "chosen"))

    def _question_alone(self, fields: Fields) -> Found | None:
        """Return a row's prompt without an answer, or None if it has no prompt."""
        prompt, shape = self._mapped_prompt(fields), "data.columns"
        if prompt is None:
            prompt, shape = detected_prompt(fields, None), "prompt"
        if not prompt and not self._old_rules:
            names = [name for name in fields.unused() if not is_bookkeeping(name)]
            names = [name for name in names if unknown.names_a_question(fields.names[name])]
            prompt = pairs.parse_prompt(fields, names[0], None) if len(names) == 1 else []
        if not prompt:
            return None
        found = Found(shape, prompt)
        return found if self._old_rules else with_prefill(found, prompt, [])

    def _conversation(self, turns: list[Message], fields: Fields, record: Record, mapped: bool) -> Record:
        """Complete a record with its turns, and with the columns that any conversation may have."""
        if not turns:
            raise RecordError("the record has no turns.\nAdd them.")
        own_reasoning = turns[-1].reasoning
        turns = self._with_media(self._with_reasoning(turns, fields, mapped), fields)
        self._judge_empty_turns(turns, fields)
        if turns[0].role != "system":
            # `instructions` is the system message of OpenAI's Responses.
            usual = (*_SYSTEM, "instructions") if "input" in fields.values and not mapped else _SYSTEM
            system = self._columns.optional(fields, "system", *usual)
            if isinstance(system, str) and _PARTS_IN_TEXT.match(system):
                system = maybe_data(system)
            if system := plain_text(system, "system", fields) if system else self._system:
                turns.insert(0, Message("system", system))
        elif "system" in self._columns and not mapped:
            extra = plain_text(self._columns.optional(fields, "system") or "", "system", fields)
            if extra not in turns[0].content and self._to_learn:
                fields.hidden.append(self._columns.name("system"))
                fields.warnings.append("[has|have] a system turn, which wins over data.columns.system")
        is_bedrock = "tools" in keys_of(maybe_data(fields.values.get("toolconfig")))
        usual_tools = _TOOLS if is_bedrock else _TOOLS[:2]
        column = fields.names.get(fields.find(*usual_tools) or "", "tools")
        tools = parse_tools(self._columns.optional(fields, "tools", *usual_tools), column, fields)
        kwargs = as_data(fields.take("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise RecordError(
                'chat_template_kwargs is not an object.\nWrite {"enable_thinking": false}, say.'
            )
        label = self._label(fields)
        return replace(
            record,
            messages=tuple(self._as_labelled(turns, label)),
            tools=tools,
            template_kwargs=kwargs,
            absent_columns=tuple(fields.absent),
            label=label,
            reasoning_from_column=turns[-1].reasoning != own_reasoning,
        )

    def _judge_empty_turns(self, turns: list[Message], fields: Fields) -> None:
        """Refuse a record that asks nothing at all. In a longer conversation, a user may say nothing."""
        said = [turn for turn in turns if turn.role != "assistant"]
        if all(turn.content.strip() or turn.media for turn in said if turn.role == "user"):
            return
        has_system = any(map(fields.holds, _SYSTEM)) or self._columns.has_cell(fields, "system")
        asks = has_system or any(turn.content.strip() or turn.media for turn in said)
        if self._is_trained_on and not (asks or fields.old_rules):
            raise RecordError("the prompt is empty.\nWrite one in, or leave the record out.")
        fields.warnings.append("[has|have] an empty user turn")

    def _as_labelled(self, turns: list[Message], label: bool | None) -> list[Message]:
        return preferences.as_context(turns) if label is False else turns

    def _is_token_ids(self, fields: Fields, mapped: bool) -> bool:
        if all(fields.values.get(name) in (None, "") for name in ID_COLUMNS):
            return False
        if self._prefer_token_ids:
            return True
        has_pair = any(any(map(fields.holds, (column, *answers))) for _, column, answers in _pairs_in(fields))
        return not (mapped or has_pair or any(map(fields.holds, (*_CONVERSATIONS, "text"))))

    def _label(self, fields: Fields) -> bool | None:
        """Return whether the column in `data.columns.label` calls the answer good."""
        value = self._columns.optional(fields, "label")
        if "label" not in self._columns or "label" in fields.absent:
            return None
        name = self._columns.name("label")
        if (label := preferences.label_of(fields.names.get(name, name), value)) is None:
            raise RecordError(
                f"{name} is {value!r:.40}, which is neither good nor bad.\nWrite true or false."
            )
        return label

    def _with_reasoning(self, turns: list[Message], fields: Fields, mapped: bool) -> list[Message]:
        """Give the last answer the reasoning in a column, unless it has that already."""
        last = turns[-1]
        if last.role != "assistant":
            return turns
        if "reasoning" in self._columns:
            value = self._columns.optional(fields, "reasoning")
        else:
            column = None if mapped or last.reasoning else fields.find(*_REASONING)
            value = column and fields.values[column]
            # A request's `reasoning` and `thinking` are settings.
            is_text = isinstance(value, str) and value.strip().lower() not in ("on", "off", "true", "false")
            is_steps = isinstance(value, list) and all(isinstance(step, str) for step in value)
            if not column or not (is_text or is_steps) or Said([last]).includes(value):
                fields.hidden += [fields.path(column)] if column and not (is_text or is_steps) else []
                if column and isinstance(value, dict) and not value.keys() & {"text", "content", "steps"}:
                    fields.take(column)
                return turns
            fields.take(column)
        reasoning = plain_text(value, "reasoning", fields) if value else ""
        return [*turns[:-1], replace(last, reasoning="\n".join(filter(None, (reasoning, last.reasoning))))]

    def _with_media(self, turns: list[Message], fields: Fields) -> list[Message]:
        if self._takes_media:
            columns = {k: self._columns.optional(fields, f"{k}s", f"{k}s", k) for k in ("image", "video")}
            turns = place_media(turns, columns)
        elif kinds := [medium.kind for turn in turns for medium in turn.media]:
            raise UnreadMedia(
                f"a turn has a part of type {kinds[0]!r}, which a text model cannot read.\n"
                f"Remove it{_TO_READ_MEDIA}."
            )
        if left := fields.find(*_MEDIA):
            model, other = ("the model", "") if self._takes_media else ("a text model", _TO_READ_MEDIA)
            raise UnreadMedia(
                f"the record has {left}, which {model} cannot read.\nRemove that column{other}."
            )
        return turns

    def _mapped(self, fields: Fields) -> Found | None:
        """Return the content as `data.columns` maps it, or None if it maps none."""
        columns = self._columns
        if "text" in columns:
            return Found("data.columns", as_text(columns.value(fields, "text"), columns.name("text")))
        is_pair = "rejected" in columns and columns.name("rejected") not in self.ignored_columns
        if is_pair and "assistant" not in columns and self._to_learn:
            chosen = columns.name("chosen") if "chosen" in columns else "chosen"
            raise _preference_data(fields, chosen, columns.name("rejected"), has_prompt=True)
        role = columns.first("assistant", "chosen")
        if not role and "messages" not in columns:
            return None
        answer, prompt = columns.value(fields, role) if role else None, self._mapped_prompt(fields)
        if not role:
            self._refuse_preference(fields, prompt)
            if prompt and prompt[-1].role != "assistant" and self._to_learn and not self._old_rules:
                unknown.refuse_unmapped_answer(fields, columns.name("messages"))
            return Found("data.columns", prompt or [])
        name = columns.name(role)
        if role == "chosen" or name in preferences.CHOSEN:
            return Found("data.columns", _chosen_alone(fields, answer, name, prompt))
        prompt = detected_prompt(fields, answer) if prompt is None else prompt
        if not prompt:
            raise unknown.unknown_shape(fields)
        return Found("data.columns", joined(prompt, _side(answer, "assistant", name, fields)))

    def _mapped_prompt(self, fields: Fields) -> list[Message] | None:
        columns = self._columns
        if "messages" in columns:
            return parse_turns(columns.value(fields, "messages"), columns.name("messages"), fields)
        if "user" in columns:
            return _side(columns.value(fields, "user"), "user", columns.name("user"), fields)
        return None

    def _refuse_preference(self, fields: Fields, turns: list[Message] | None) -> None:
        """Raise Unsettled for a preference pair, unless `turns` already end on its chosen answer."""
        chosen, rejected = preferences.sides_of(fields)
        if not (chosen and rejected and self._to_learn):
            return
        if turns and turns[-1].role == "assistant" and Said(turns).includes(fields.values[chosen]):
            return
        value = maybe_data(fields.values[chosen])
        has_prompt = bool(turns or fields.find(*PROMPTS) or are_turns(value))
        has_prompt = has_prompt or bool(isinstance(value, str) and preferences.transcript_turns(value))
        raise _preference_data(fields, chosen, rejected, has_prompt=has_prompt)

    def _detected(self, fields: Fields) -> Found:
        """Return the content of the first known shape that fits the columns."""
        if column := _turns_column(fields):
            shape = _CONVERSATIONS.get(column, "Gemini")
            turns = parse_turns(fields.take(column), column, fields)
            self._refuse_preference(fields, turns)
            if not turns or turns[-1].role == "assistant":
                return Found(shape, turns)
            if chosen := preferences.sides_of(fields)[0]:
                return Found(shape, _chosen_alone(fields, fields.take(chosen), chosen, turns))
            return Found(shape, joined(turns, _reply(fields)))
        # Beside another prompt, even a missing one, `input` is only its supplement.
        fitting = [pair for pair in _pairs_in(fields) if pair[1] != "input"] or _pairs_in(fields)
        # A table of mixed shapes has empty cells for the other shapes' columns.
        for shape, column, answers in sorted(fitting, key=lambda pair: not fields.holds(pair[1])):
            if fields.holds(column) or not fields.holds("text"):
                if not fields.find(*answers) and preferences.sides_of(fields)[0]:
                    break
                found = _pair(fields, shape, column, answers)
                self._refuse_preference(fields, found.turns)
                return found
        self._refuse_preference(fields, None)
        if not fields.holds("text") and (chosen := preferences.sides_of(fields)[0]):
            return Found("prompt/chosen", _chosen_alone(fields, fields.take(chosen), chosen, None))
        unknown.refuse_single_turn(fields)
        # Beside an answer or an instruction, `text` is one side of a pair and not the whole.
        if "text" in fields.values and not fields.find(*ANSWERS, "instruction", "prompt", "question"):
            if isinstance(text := fields.take("text"), list | dict):
                raise RecordError("text is a list or an object.\nGive a string, or map data.columns.")
            return Found("text", as_text(text, "text"))
        if (column := fields.find(*PROMPTS)) and (answer := fields.find(*_RARER_ANSWERS, *ANSWERS)):
            return _pair(fields, f"{fields.names[column]}/{fields.names[answer]}", column, (answer,))
        for column in _CONVERSATIONS:
            if column in fields.values:
                raise RecordError(f"{column} is empty.\nAdd the turns.")
        for _, column, answers in _PAIRS[:3]:
            if set(fields.values) <= {column, *FACTS_AFTER, *_SYSTEM, "history"} and column in fields.values:
                raise RecordError(f"the record has {column} and no {answers[0]}.\nAdd it.")
        raise unknown.unknown_shape(fields)


def with_prefill(found: Found, prompt: list[Message], answer: list[Message]) -> Found:
    """Return `found` with these turns. An assistant turn at the prompt's end becomes the prefill."""
    if len(prompt) < 2 or prompt[-1].role != "assistant":
        return found._replace(content=prompt + answer)
    if prompt[-1].tool_calls or prompt[-1].reasoning or prompt[-1].media:
        raise RecordError(
            "the prompt ends on an assistant turn that is not plain text, which the model cannot continue.\n"
            "Write the start of the answer in the turn's content alone, or remove the turn."
        )
    return found._replace(content=prompt[:-1] + answer, prefill=prompt[-1].content)


def _ends_on_a_blank_answer(turns: list[Message]) -> bool:
    if len(turns) < 2 or turns[-1].role != "assistant":
        return False
    return not (turns[-1].content.strip() or turns[-1].tool_calls or turns[-1].reasoning)


def _without_reasoning(record: Record) -> Record:
    turns = (
        replace(turn, reasoning="", content=_LEADING_THOUGHT.sub("", turn.content))
        if turn.role == "assistant"
        else turn
        for turn in record.messages
    )
    rejected = record.rejected and _without_reasoning(record.rejected)
    return replace(record, messages=tuple(turns), reasoning_from_column=False, rejected=rejected)


def _turns_column(fields: Fields) -> str | None:
    if column := fields.find(*_CONVERSATIONS):
        return column
    gemini = maybe_data(fields.values.get("contents"))
    return "contents" if isinstance(gemini, list) and gemini and isinstance(gemini[0], dict) else None


def _pairs_in(fields: Fields) -> list[tuple[str, str, tuple[str, ...]]]:
    """Return the entries of `_PAIRS` whose columns the row has, even if they are empty."""
    return [pair for pair in _PAIRS if pair[1] in fields.values and fields.values.keys() & pair[2]]


def _pair(fields: Fields, shape: str, column: str, answers: tuple[str, ...]) -> Found:
    answer = fields.find(*answers) or next(name for name in answers if name in fields.values)
    unread = fields.unused()
    prompt = pairs.parse_prompt(fields, column, fields.values[answer])
    used = [fields.names[name] for name in unread if name not in fields.unread]
    # A pattern cannot stand for turns, so such a prompt gets no advice that maps it.
    in_text = len(prompt) == 1 and isinstance(maybe_data(fields.values[column]), str)
    turns = joined(prompt, pairs.parse_answer(fields, answer))
    return Found(shape, turns, tuple(used) if in_text else (), fields.names[answer])


def _reply(fields: Fields) -> list[Message]:
    """Return the answer that stands beside a conversation's turns, if there is one."""
    for name in filter(fields.holds, _REPLIES):
        if turns := reply_turns(maybe_data(fields.values[name]), name, fields):
            fields.take(name)
            return parse_turns(turns, name, fields)
        if name in ANSWERS:
            return pairs.parse_answer(fields, name)
    return []


def detected_prompt(fields: Fields, answer: Any) -> list[Message]:
    """Return the turns in the first column that is known to hold a prompt, or none."""
    if column := _turns_column(fields):
        return parse_turns(fields.take(column), column, fields)
    return pairs.parse_prompt(fields, column, answer) if (column := fields.find(*PROMPTS)) else []


def _side(value: Any, role: str, column: str, fields: Fields) -> list[Message]:
    """Parse a side that `data.columns` names. The user chose it, so any other structure is JSON."""
    return pairs.turns_in(value, role, column, fields) or [Message(role, as_text(value, column))]


def answer_turns(fields: Fields, value: Any, column: str) -> list[Message]:
    """Return the turns in one side of a preference pair, which may bring the prompt with them."""
    if is_turn(data := maybe_data(value)):
        value = data
    elif not fields.old_rules and (key := min(keys_of(data) & _CONVERSATIONS.keys(), default=None)):
        wrapper = fields.inner(data, column)
        if own := wrapper.find(*_SYSTEM, *_TOOLS, *_MEDIA):
            raise RecordError(f"{column} has {own} of its own.\nMove that into a column, for both answers.")
        return parse_turns(wrapper.take(key), column, wrapper)
    answer = preferences.transcript_turns(value) if isinstance(value, str) else []
    return answer or _side(value, "assistant", column, fields)


def _chosen_alone(fields: Fields, value: Any, column: str, prompt: list[Message] | None) -> list[Message]:
    """Return the conversation that ends on a pair's chosen answer, which alone is learned."""
    answer = answer_turns(fields, value, column)
    if prompt is None:
        is_whole = any(turn.role == "user" for turn in answer)
        if not (prompt := [] if is_whole else detected_prompt(fields, value)) and not is_whole:
            raise RecordError(f"{column} has no prompt.\nName its column in data.columns.user.")
    return preferences.last_answer_only(joined(preferences.as_context(prompt), answer))


def _preference_data(fields: Fields, chosen: str, rejected: str, *, has_prompt: bool) -> Unsettled:
    chosen, rejected = (fields.names.get(name, name) for name in (chosen, rejected))
    advice = f"To train on {chosen} alone, set {setting('columns.assistant', chosen)}"
    if not has_prompt:
        texts = [fields.names[name] for name, value in fields.values.items() if isinstance(value, str)]
        prompts = [name for name in texts if name not in (chosen, rejected)]
        if prompts and len(fields.values) == 3:
            advice += f" {setting('columns.user', prompts[0])}"
        elif len(fields.values) == 2:
            advice = f"To train on {chosen} alone, as plain text, set {setting('columns.text', chosen)}"
        else:
            advice += " and name the prompt's column in data.columns.user."
    return Unsettled(
        f"this is preference data ({chosen} and {rejected}), and fine-tuning learns one answer.\n{advice}",
        PreferenceData,
    )
