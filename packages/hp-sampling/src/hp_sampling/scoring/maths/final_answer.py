"""Finds the final answer of a tidied text: the last marked one, or else the last expression."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hp_sampling.scoring.maths.expressions import Expression, find_expressions

_OPENING = re.compile(r"\\(?:boxed|fbox) ?\{|<answer>|(?<!#)####(?!#):?\s*+", re.I)
_BRACE = re.compile(r"\\.|[{}]")
_END_TAG = re.compile(r"</answer>|\Z", re.I)
_END_OF_LINE = re.compile(r"\n|####|\Z")
_HEADING = re.compile(r"\d\d?[.)] [^\W\d]")
_ANNOUNCEMENT = re.compile(
    r"""(?: \banswer(?:\ to\ th\w+\ \w+)?["']?\ ?(?:is\b|would\ be\b|[:=])
          | \u7b54\u6848\ ?[\u662f\u4e3a\u70ba:] | \u7b54\u3048\u306f
          | \b(?:antwort|respuesta|r\u00e9ponse|resposta|risposta|\u043e\u0442\u0432\u0435\u0442)
            (?:\ final\w?)?\ ?(?::|(?:ist|lautet|est?|[\u00e9\u00e8])\b) )
        (?:[\s:,"']|about\b|approximately\b|exactly\b|equal\ to\b|therefore\b|\\approx)*+""",
    re.I | re.X,
)
_DOUBT = r"or|maybe|perhaps|possibly|alternatively"
_OR = re.compile(
    rf"""(?P<noun>\ ?(?!(?:{_DOUBT})\b)[^\W\d\u6216\u8fd8]{{1,20}}\b)?\W*+(?:but\ )?
         (?:(?:{_DOUBT}|it\ (?:could|might|may))\b|\u6216\u8005?|\u8fd8\u662f)
         (?:\W|(?:{_DOUBT}|it|s|is|could|might|may|be|the|answer|even|also|else|rather)\b)*+""",
    re.I | re.X,
)
_AND = re.compile(r",? ?(?:and|to|&|\u548c|\u5230) ?")
_WORD_AFTER = re.compile(r" ?([^\W\d]+)")
_CALCULATION = re.compile(r"[\d)] ?= ?-?\d")
_RETRACTION = re.compile(r"\b(?:wait|actually|correction)\b", re.I)
_DEEPEST = 4  # marks within marks

Mark = Literal["box", "tag", "phrase", "none"]


@dataclass(frozen=True)
class FinalAnswer:
    """What a text gives as its answer.

    Attributes:
        values: One expression, or all that are offered together, as in `17 or 18`.
        text: The marked text, or all of a text without a mark.
        mark: `box`, `tag` for `<answer>` and `####`, `phrase` for "the answer is", or `none`.
        before: What is before the values, within the mark.
        after: What is after them.
    """

    values: Sequence[Expression]
    text: str
    mark: Mark
    before: str = ""
    after: str = ""

    @property
    def rest(self) -> str:
        return f"{self.before} {self.after}"


def final_answer(text: str, mark: Mark = "none", depth: int = 0) -> FinalAnswer:
    """Return the final answer of a text, which is itself within `depth` marks of which `mark` is the last."""
    if enclosed := dict(_enclosed(text)):
        return _of_enclosed(text, enclosed, depth) if depth < _DEEPEST else FinalAnswer([], "", mark)
    found = [one for one in find_expressions(text) if not text.endswith(("not ", "n't "), 0, one.start)]
    starts = {one.start: at for at, one in enumerate(found)}
    announced = [match.end() for match in _ANNOUNCEMENT.finditer(text)]
    if followed := [end for end in announced if end in starts and not _HEADING.match(text, end, end + 4)]:
        at = starts[followed[-1]]
        # "The answer is 9 eggs * 2 = 18" goes on to its result.
        while at + 1 < len(found) and _goes_on(text[found[at].end : found[at + 1].start]):
            at += 1
        if not _is_superseded(found[at], found[at + 1 :], text):
            values = _offered_with(at, found, text)
            return FinalAnswer(values, _sentence_at(text, followed[-1]), "phrase", "", text[values[-1].end :])
    if not found:
        return FinalAnswer([], text, mark)
    values = _offered_with(len(found) - 1, found, text)
    return FinalAnswer(values, text, mark, text[: values[0].start], text[values[-1].end :])


def _is_superseded(announced: Expression, later: Sequence[Expression], text: str) -> bool:
    """Return whether an announced answer is only the first step of a calculation, or is taken back."""
    calculates = _CALCULATION.search(announced.text) and any(_CALCULATION.search(one.text) for one in later)
    return bool(later and (calculates or _RETRACTION.search(text, announced.end, later[-1].start)))


def _enclosed(text: str) -> Iterator[tuple[Expression, Mark]]:
    """Yield the content of each outermost box, `<answer>` and `####` line, with the place of the whole."""
    done, seen = 0, False
    while opening := _OPENING.search(text, done):
        start = opening.end()
        if opening[0].endswith("{"):
            end = _closing_brace(text, start)
            if end is None:  # It was cut off, perhaps within the number.
                yield Expression("?", "", opening.start(), len(text)), "tag"
                return
            done = end + 1
        elif opening[0].endswith(">"):
            end, done = next(_END_TAG.finditer(text, start)).span()
        else:
            end = done = next(_END_OF_LINE.finditer(text, start)).start()
            if _is_heading(text[start:end], seen, is_last=end == len(text)):
                done = start
                continue
        if content := text[start:end].strip():
            seen = True
            yield Expression(content, "", opening.start(), done), "box" if opening[0][0] == "\\" else "tag"


def _is_heading(line: str, after_mark: bool, is_last: bool) -> bool:
    """Return whether `####` before this line is Markdown's."""
    if is_last and not after_mark:
        return False
    first = find_expressions(line)[:1]
    if not first or first[0].start > 0:
        return True
    return not is_last and (bool(_HEADING.match(line)) or len(line[first[0].end :].split()) > 2)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _of_enclosed(text: str, enclosed: dict[Expression, Mark], depth: int) -> FinalAnswer:
    outside, done = [], 0
    for one in enclosed:
        outside += [text[done : one.start], "#" * (one.end - one.start)]
        done = one.end
    found = sorted([*enclosed, *find_expressions("".join(outside) + text[done:])], key=lambda one: one.start)
    last = next(reversed(enclosed))
    values: list[Expression] = []
    answers = {}
    for one in _offered_with(found.index(last), found, text, enclosed):
        if one in enclosed:
            content = one.text.replace("\n", " ") if enclosed[one] == "box" else one.text
            answers[one] = inner = final_answer(content, enclosed[one], depth + 1)
            values += inner.values or ([one] if one is not last else [])
        else:
            values.append(one)
    if len({answer.text for answer in answers.values()}) > 1:
        return replace(answers[last], values=values, text=", ".join(one.text for one in answers.values()))
    return replace(answers[last], values=values if answers[last].values else [])


def _offered_with(
    at: int, found: Sequence[Expression], text: str, enclosed: dict[Expression, Mark] | None = None
) -> list[Expression]:
    """Return the expression at an index, with those that are its alternatives or in one list with it."""

    def joined(index: int) -> bool:
        first, second = found[index], found[index + 1]
        gap = text[first.end : second.start]
        if len(gap) > 60:
            return False
        word = _WORD_AFTER.match(text, second.end, second.end + 30)
        if alternative := _OR.fullmatch(gap):
            # "120 minutes, or 2 hours" says one thing twice.
            noun = first.unit or (alternative["noun"] or "").strip()
            return not noun or noun == (second.unit or (word and word[1])) or not noun.isascii()
        if enclosed:
            both = first in enclosed and second in enclosed and not re.search(r"\.\s|\n\n", gap)
            return both and bool(_AND.fullmatch(gap) or re.fullmatch(r"[\W_]*(?:and )?(?:[a-z] ?= ?)?", gap))
        if any(re.search(r"^[^=a-z]*\d[^=]*=", one.text[:100]) for one in (first, second)):  # calculations
            return False
        if _AND.fullmatch(gap):
            return not text.endswith("from ", 0, first.start)
        if "\n" in gap:
            alone = text[first.start - 1 : first.start] in ("", "\n", "\N{RIGHTWARDS ARROW}")
            return alone and not word and not re.search(r"\w", gap)
        if re.fullmatch("[,;]? ?", gap):
            # "In 2020, 18 people came" is no list, and "3 hours 20 minutes" is one answer.
            in_list = index > 0 and re.fullmatch("[,;]? ?", text[found[index - 1].end : first.start][:3])
            return bool(in_list or first.unit or not (second.unit or (word and word[1] not in ("and", "or"))))
        return False

    start = end = at
    while start > 0 and joined(start - 1):
        start -= 1
    while end + 1 < len(found) and joined(end):
        end += 1
    return list(found[start : end + 1])


def _goes_on(gap: str) -> bool:
    return bool(re.fullmatch(r"(?: [a-zA-Z/]+){0,3} ?(?:[+*/=x]|- |\\times|\\div|\\cdot) ?", gap[:80]))


def _sentence_at(text: str, start: int) -> str:
    return re.split(r"\n|\. (?=[A-Z])", text[start:], maxsplit=1)[0]
