"""Parses records whose preferences are learned: pairs of answers, and answers with a label."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from hp_data.errors import RecordError, Unsettled, listed, setting
from hp_data.parsing import preferences
from hp_data.parsing.fields import Fields, as_text, maybe_data
from hp_data.parsing.logs import with_request_unwrapped
from hp_data.parsing.mapping import ColumnMap
from hp_data.parsing.pairs import joined
from hp_data.parsing.parts import is_wrapping
from hp_data.parsing.shapes import ANSWERS, PROMPTS, TURN_COLUMNS, RecordParser, answer_turns, detected_prompt
from hp_data.parsing.turns import are_turns
from hp_data.parsing.unused import Said, is_bookkeeping, refuse_lost_content
from hp_data.schema import Message, Origin, Record

_SIDES = {"chosen": preferences.CHOSEN, "rejected": preferences.REJECTED}
_USUAL_LABELS = ("label", "kto_tag")
_OF_ONE_SIDE = ("rejected_images", "rejected_videos", "rejected_audios", "rejected_tools")
_SHAPE = "chosen/rejected"
_SENTENCE_ENDS = (".", "!", "?", "\u3002")


class PreferenceParser(RecordParser):
    """Parses pairs and labelled answers. A pair's Record is its chosen answer, with the other in `rejected`.

    Where labels are learned from, a pair stands for a good answer and a bad one. Only the last answer has a
    weight. A record that is only to be answered may have any shape.
    """

    def _record(self, fields: Fields, origin: Origin, noted: set[str], mapped: bool) -> Record:
        if columns := self._sides(fields):
            record = self._pair(fields, columns, origin)
        elif not self._to_learn:
            return super()._record(fields, origin, noted, mapped)
        else:
            record = self._labelled(fields, origin, mapped)
        if self._to_learn and not mapped:
            # Scores are often what the preference was made from.
            scores = (name for name in fields.unread if preferences.is_score(name, fields.values[name]))
            settled = {*noted, *self.ignored_columns, *scores}
            said = Said(record.messages if record.text is None else record.text)
            refuse_lost_content(fields, said, settled, self._ignored, (), "")
        return record

    def _sides(self, fields: Fields) -> list[str] | None:
        """Return the columns of a pair's two answers, or None if the row is no pair."""
        if "label" in self._columns and not self._needs_pairs:
            return None
        found = []
        for role, names in _SIDES.items():
            present = [n for n in names if n in fields.values and not preferences.is_flag(fields.values[n])]
            usual = fields.find(*present) or next(iter(present), None)
            found.append(self._columns.name(role) if role in self._columns else usual)
        if found[0] is None and found[1] and not fields.old_rules:
            found[0] = self._own_answer(fields, found[1])
        if None in found:
            return None
        columns, is_expected = list(map(str, found)), self._needs_pairs or self._columns.first(*_SIDES)
        # A table of mixed shapes has empty cells for the other shapes' columns.
        return columns if is_expected or any(map(fields.holds, columns)) else None

    def has_sides(self, row: Any) -> bool:
        """Return whether a row has the columns of a pair, whatever is in them."""
        cells = with_request_unwrapped(row) if isinstance(row, dict) else None
        return cells is not None and bool(self._sides(Fields(cells, self.ignored_columns)))

    def _own_answer(self, fields: Fields, rejected: str) -> str | None:
        """Return the column of a record for fine-tuning that has a worse answer beside it, as in ms-swift."""
        if "rejected" not in self._columns and (
            preferences.label_of(rejected, fields.values[rejected]) is not None
            or (_label_columns(fields) and not self._needs_pairs)
        ):
            return None
        return None if "assistant" in self._columns else fields.find(*ANSWERS, *TURN_COLUMNS)

    def _pair(self, fields: Fields, columns: list[str], origin: Origin) -> Record:
        if unread := self._columns.first("assistant", "label", "reasoning"):
            raise Unsettled(
                f"data.columns.{unread} is about one answer, and a pair has two.\n"
                "Remove it; data.columns.chosen and data.columns.rejected name them."
            )
        values = [
            self._columns.value(fields, role) if role in self._columns else fields.take(column)
            for role, column in zip(_SIDES, columns, strict=True)
        ]
        chosen, rejected = (answer_turns(fields, *side) for side in zip(values, columns, strict=True))
        prompt = self._prompt(fields, chosen, values[0])
        if not fields.old_rules:
            names = [fields.names.get(name, name) for name in columns]
            _refuse_unclear_sides(names, values, [chosen, rejected], self._columns)
            if own := fields.find(*_OF_ONE_SIDE):
                raise RecordError(f"{own} gives the rejected answer another prompt.\nGive both the same.")
        if not (prompt or any(turn.role == "user" for turn in chosen)):
            return _pair_of_texts(values, columns, origin, fields)
        if not (prompt or fields.old_rules or any(turn.role == "user" for turn in rejected)):
            # The rejected answer takes the place of all that follows the last question.
            asked = max(index for index, turn in enumerate(chosen) if turn.role == "user")
            rejected = chosen[: asked + 1] + rejected
        prompt, chosen, rejected = _split(joined(prompt, chosen), joined(prompt, rejected), columns)
        # As if mapped, since a column such as `rationale` belongs to neither answer.
        record = self._conversation([*prompt, *chosen], fields, Record(origin, _SHAPE), mapped=True)
        record = replace(record, messages=(*record.messages[: -len(chosen)], *chosen), label=True)
        other = replace(record, messages=(*record.messages[: -len(chosen)], *rejected), label=False)
        return replace(record, rejected=other)

    def _prompt(self, fields: Fields, chosen: list[Message], value: Any) -> list[Message]:
        """Return the turns that stand apart from a pair's answers, which may be none."""
        prompt = self._mapped_prompt(fields)
        if prompt is None and any(turn.role == "user" for turn in chosen):
            return []
        prompt = prompt or detected_prompt(fields, value) or _only_other_text(fields)
        if len(prompt) == 1:
            prompt = preferences.transcript_turns(prompt[0].content) or prompt
        # The conversation may end on the chosen answer, and a transcript on a bare "Assistant:".
        if prompt and prompt[-1].role == "assistant" and prompt[-1].content in ("", chosen[-1].content):
            return prompt[:-1]
        return prompt

    def _labelled(self, fields: Fields, origin: Origin, mapped: bool) -> Record:
        if self._needs_pairs:
            fix = (
                "Name them in data.columns.chosen and data.columns.rejected, and the prompt in "
                "data.columns.user."
            )
            if labels := _label_columns(fields):
                fix = f"For answers that {fields.names[labels[0]]} calls good or bad, set method=kto"
            raise RecordError(f"the columns {listed(fields.names.values())} hold no pair of answers.\n{fix}")
        found = self._content(fields)
        if isinstance(found.content, str) or not found.content or found.content[-1].role != "assistant":
            raise RecordError("the record has no prompt with an answer.\nA label is about such an answer.")
        record = self._conversation(found.content, fields, Record(origin, found.shape), mapped)
        if record.label is None:
            raise RecordError(
                "no column says whether the answer is good.\n"
                "Add one named label, with true or false, or name it in data.columns.label."
            )
        return record

    def _label(self, fields: Fields) -> bool | None:
        if "label" in self._columns or self._needs_pairs or self._sides(fields):
            return super()._label(fields)
        if len(names := _label_columns(fields)) > 1:
            raise Unsettled(
                f"each of {listed(fields.names[name] for name in names)} may be the answer's label.\n"
                f"If the first is, set {setting('columns.label', fields.names[names[0]])}"
            )
        return preferences.verdict(fields.names[names[0]], fields.take(names[0])) if names else None

    def _as_labelled(self, turns: list[Message], label: bool | None) -> list[Message]:
        return preferences.last_answer_only(turns)


def _label_columns(fields: Fields) -> list[str]:
    """Return the columns that call the answer good or bad, or of several the one with a usual name."""
    names = [n for n in fields.unread if preferences.verdict(fields.names[n], fields.values[n]) is not None]
    return [name for name in _USUAL_LABELS if name in names][:1] or names


def _only_other_text(fields: Fields) -> list[Message]:
    """In a table of a pair's two answers and one more text, that text is the prompt."""
    texts = {name: text for name in fields.unused() if isinstance(text := fields.values[name], str)}
    names = [name for name in texts if not (is_bookkeeping(name) or preferences.is_score(name, texts[name]))]
    is_prompt = len(names) == 1 and not preferences.NO_PROMPT.intersection(preferences.words_of(names[0]))
    return [Message("user", fields.take(names[0]))] if is_prompt else []


def _split(chosen: list[Message], rejected: list[Message], columns: list[str]) -> list[list[Message]]:
    """Return the turns that two conversations begin with, as context, and each one's answer."""
    contexts = map(preferences.as_context, (chosen[:-1], rejected[:-1]))
    prompt = [turn for turn, _ in takewhile(lambda turns: turns[0] == turns[1], zip(*contexts, strict=False))]
    answers = [turns[len(prompt) :] for turns in (chosen, rejected)]
    if any(turn.role in ("system", "user") for answer in answers for turn in answer):
        raise RecordError(
            f"{' and '.join(columns)} differ before their last answers, or do not end on one.\n"
            "Give both the same prompt, and an assistant turn after it."
        )
    if not prompt or prompt[-1].role == "assistant":
        raise RecordError("the prompt ends on an assistant turn.\nEnd it on the turn that is answered.")
    return [prompt, *answers]


def _pair_of_texts(texts: list[Any], columns: list[str], origin: Origin, fields: Fields) -> Record:
    """Return a pair of plain texts, whose prompt is what both begin with."""
    empty = [name for name in PROMPTS if name in fields.values and not fields.holds(name)]
    are_texts = all(isinstance(text, str) and text.strip() for text in texts)
    are_texts = are_texts and (fields.old_rules or maybe_data(texts[0]) is texts[0])
    if not are_texts or texts[0].split()[0] != texts[1].split()[0]:
        if empty:
            raise RecordError(f"{fields.names[empty[0]]} is empty.\nWrite the prompt in.")
        raise RecordError(
            f"{' and '.join(columns)} have no prompt, in a column or at the start of both.\n"
            "Name its column in data.columns.user."
        )
    rejected = Record(origin, "chosen/rejected text", text=texts[1], label=False)
    return replace(rejected, text=texts[0], label=True, rejected=rejected)


def _refuse_unclear_sides(
    names: list[str], values: list[Any], sides: list[list[Message]], columns: ColumnMap
) -> None:
    """Raise if a side lists several answers or wraps one. Each list has the chosen side, then the other."""
    data = [maybe_data(value) for value in values]
    is_data = [isinstance(one, list | dict) for one in data]
    # Answers that are meant as JSON come in twos, and are rarely lists of sentences.
    meant_as_json = all(is_data) and not any(map(_lists_answers, data))
    for role, name, value, one, turns in zip(_SIDES, names, values, data, sides, strict=True):
        if len(turns) > 1 and all(turn.role == "assistant" and not turn.tool_calls for turn in turns):
            raise RecordError(f"{name} holds {len(turns)} answers.\nWrite a record for each pair.")
        is_string, key = isinstance(value, str), f"columns.{role}"
        # Beside prose, a string of JSON may be chosen for being JSON.
        if columns.is_pattern(role) or (role == "chosen" and is_string and not is_data[1]):
            continue
        if [turn.content for turn in turns] != [as_text(value, name)]:
            continue
        as_json = f"Only if the answer is all of it, as JSON, set {setting(key, '{' + name + '}')}"
        if isinstance(one, list) and one and not meant_as_json:
            raise Unsettled(
                f"{name} is a list, which may hold several answers.\nWrite a record for each pair.\n"
                f"To compare the first alone, set {setting(key, f'{name}.0')}\n{as_json}"
            )
        if not is_string and is_wrapping(one):
            raise Unsettled(
                f"{name} is a structure that hp does not know: {as_text(one, name):.80}\n"
                f"Name the text in it in data.{key}, as in {name}.KEY\n{as_json}"
            )


def _lists_answers(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return any(are_turns(one) or (isinstance(one, str) and one.endswith(_SENTENCE_ENDS)) for one in items)
