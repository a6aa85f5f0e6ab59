"""Decides whether an answer is mathematically equal to a reference."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

from hp_sampling.scoring.maths import units
from hp_sampling.scoring.maths.algebra import are_equal
from hp_sampling.scoring.maths.expressions import Expression, has_variable
from hp_sampling.scoring.maths.final_answer import FinalAnswer, final_answer
from hp_sampling.scoring.maths.notation import tidy
from hp_sampling.scoring.maths.rationals import read_rational

_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|[^\W\da-zA-Z_]{1,2}")
_NAME = re.compile(r"\\?[a-zA-Z]+(?:_\w|_\{\w+\})?(?:\([^()]*\))?")
_EQUALS = re.compile(r"(?<![<>!])=(?![^{}()]{0,40}[})])")
_RELATION = re.compile(r"[<>]|\\(?:[lg]eq?|neq?|in)(?![a-z])")
# Times, ratios, ranges, dates, versions and numbers in another base are not to be computed.
_CODE = re.compile(r"\d+(?:(?::\d+)+|(?:-\d+)+|(?:/\d+){2}|(?:\.\d+){2,}|_\d+|_\{\d+\})")
_ARITHMETIC = re.compile(r"(?:[-+*/\d., ()]|\\times|\\cdot|\\div)+")
_RESULT = re.compile(r"(?:\b(?:is|are|was|were|be|equals?|makes?|gets?|gives?|leaves|costs?|so)|=) ?\Z")
_CHOICE = re.compile(r"(?:<answer>|####|(?i:answer(?: is:?|:)))\s*+\(?([A-J])\)?\.?\s*+(?:</answer>)?\Z")
_FLOAT = re.compile(r"-?\d*\.\d+")
_WORDS_OF_A_SOLUTION, _LONGEST_LIST = 6, 50


@dataclass(frozen=True)
class _Reference:
    """A reference's final answer. Without `values` it is matched by its `text`, word for word."""

    values: Sequence[Expression]
    text: str
    is_plain: bool  # whether it is marked, or has nothing else in it


def same_number(answer: str, reference: str) -> bool:
    """Return whether the final answers of two texts are equal."""
    if (wanted := _read_reference(reference)) is None:
        return False
    given = final_answer(text := tidy(answer))
    if not wanted.values:
        if given.mark != "box" and (choice := _CHOICE.search(text)):
            return choice[1] == wanted.text.strip("() ")
        return _same_words(given, wanted.text)
    values = given.values
    if given.mark != "box" and not wanted.values[-1].text.endswith("!"):
        values = _without_exclamation(values)
    if given.mark == "box" and _has_more(given):
        return False
    if given.mark == "box" and len(_as_list(values)) > len(values):  # There `2,1` may be a list too.
        return _same_values(values, wanted.values) or _same_values(_as_list(values), _as_list(wanted.values))
    if given.mark == "none" and _is_undone(values, wanted.values):
        return False
    return bool(values) and len(values) <= _LONGEST_LIST and _same_values(values, wanted.values)


def has_number(reference: str) -> bool:
    """Return whether a reference has a final answer that can be compared."""
    return _read_reference(reference) is not None


def is_number(reference: str) -> bool:
    """Return whether a reference is mathematics and nothing else, or marks its final answer."""
    found = _read_reference(reference)
    return bool(found and found.is_plain)


@lru_cache(maxsize=1024)
def _read_reference(reference: str) -> _Reference | None:
    found = final_answer(text := tidy(reference))
    if found.mark != "box" and (choice := _CHOICE.search(text)):
        return _Reference([], choice[1], True)
    values, words = found.values, len(_WORD.findall(found.rest))
    if found.mark == "box" or (reference.startswith("\\") and found.mark == "none" and words < 3):
        by_text = _has_more(found) or _is_compound(found)
        return _Reference([] if by_text else values, found.text, True) if found.text else None
    if not values:
        return None
    if words or found.mark == "phrase":
        values = _without_exclamation(values)
    if found.mark == "phrase":
        ends = words <= 3 and not re.search(r"\d", found.after)
        return _Reference([] if _is_compound(found) else values, found.text, ends)

    is_plain = words <= 2 if found.mark == "tag" else _is_mathematics(found)
    is_result = ("=" in values[-1].text and not has_variable(values[-1].text)) or _RESULT.search(
        found.before[-20:]
    )
    if words < _WORDS_OF_A_SOLUTION and "\n" not in found.text:
        by_text = _is_compound(found) or (_has_more(found) and not is_result)
        return _Reference([] if by_text else values, found.text, is_plain)
    # A worked solution has to leave no doubt which of its numbers is the result.
    is_alone = not re.search(r"\d", re.split(r"[.!?]\s|\n", found.before)[-1])
    if (is_result or is_alone or len(_WORD.findall(found.after)) <= 2) and not _has_several_units(values):
        return _Reference(values, found.text, False)
    return None


def _has_more(found: FinalAnswer) -> bool:
    """Return whether the values are only a part of the mathematics in their text."""
    return bool(re.search(r"[\d+^_\\]", found.rest.replace(r"\approx", "")))


def _has_several_units(values: Sequence[Expression]) -> bool:
    return any(value.unit not in ("", values[-1].unit) for value in values)


def _is_compound(found: FinalAnswer) -> bool:
    """Return whether several values get their meaning from words, as in "3 hours 20 minutes" or a date."""
    has_words = found.mark == "none" and bool(_WORD.search(found.rest))
    return len(found.values) > 1 and (has_words or _has_several_units(found.values))


def _is_mathematics(found: FinalAnswer) -> bool:
    """Return whether a text is surely mathematics, and no label such as `B2`, `007` or `1, 2, 3`."""
    text = found.values[0].text
    if found.rest.strip(" .\u3002"):
        return False
    if len(found.values) > 1:
        return bool(re.search(r"[=\\]", found.text))
    if has_variable(text) and read_rational(text) is None:
        return bool(re.search(r"[\\^=]|\d.*\+.|\+.*\d", text))
    return not re.fullmatch(r"0\d+|\d+(?:[-.]\d+){2,}|\d+-\d+", text)


def _without_exclamation(values: Sequence[Expression]) -> list[Expression]:
    return [replace(value, text=value.text.rstrip("! ")) for value in values]


def _is_undone(values: Sequence[Expression], wanted: Sequence[Expression]) -> bool:
    """Return whether an answer only repeats a sum such as `6 * 7`, where the reference gives its result."""

    def is_sum(value: Expression) -> bool:
        return bool(_ARITHMETIC.fullmatch(value.text)) and read_rational(value.text) is None

    result = read_rational(_sides(wanted[0].text)[1]) is not None
    return len(values) == 1 and result and is_sum(values[0])


def _same_words(given: FinalAnswer, reference: str) -> bool:
    def tokens(text: str) -> list[str]:
        found = re.findall(r"\d+(?:\.\d+)?|\\?[^\W\d_]+|[^\s,.;:(){}]", text.casefold())
        return [units.SYMBOLS.get(token, token) for token in found if token != "and"]

    made, wanted = tokens(given.text), tokens(reference)
    if not wanted or made[-len(wanted) :] != wanted:
        return False
    before = made[: -len(wanted)]
    return not before or (given.mark == "none" and bool(_RESULT.fullmatch(before[-1])))


def _same_values(given: Sequence[Expression], wanted: Sequence[Expression]) -> bool:
    if len(wanted) == 1 and all(_same(value, wanted[0]) for value in given):
        return True
    if len(given) != len(wanted):
        given, wanted = _as_list(given), _as_list(wanted)
    if len(given) == len(wanted) > 1:
        names = {_sides(one.text)[0] for one in wanted}
        if len(names) > 1 and not any(_sides(one.text)[0] for one in given):  # as for `x = 2, y = 3`
            return all(map(_same, given, wanted))
        left = list(wanted)
        for value in given:
            if (match := next((one for one in left if _same(value, one)), None)) is None:
                return False
            left.remove(match)
        return True
    if len(given) == len(wanted) or any(_is_ordinary(side) for side in (given, wanted)):
        return False
    # A list may equal a set, a tuple or an expression with ±.
    return are_equal(*(", ".join(_latex(value.text) for value in side) for side in (given, wanted)))


def _is_ordinary(values: Sequence[Expression]) -> bool:
    return len(values) == 1 and read_rational(_sides(values[0].text)[1].rstrip(" %")) is not None


def _as_list(values: Sequence[Expression]) -> Sequence[Expression]:
    """Beside a list, `1,2` is a list too, and no decimal."""
    if len(values) == 1 and re.fullmatch(r"-?\d+,\d{1,2}", values[0].text):
        return [replace(values[0], text=member) for member in values[0].text.split(",")]
    return values


def _sides(text: str) -> tuple[str, str]:
    """Return what is left of the first equals sign, and what is right of the last."""
    first, *others = _EQUALS.split(text)
    return (first.strip(), others[-1].strip()) if others else ("", text)


def _same(given: Expression, wanted: Expression) -> bool:
    if units.differ(given.unit, wanted.unit):
        return False
    if _squeezed(given.text) == _squeezed(wanted.text):
        return True
    (name, answer), (wanted_name, reference) = _sides(given.text), _sides(wanted.text)
    if _RELATION.search(given.text + wanted.text):
        return not (_is_ordinary([given]) or _is_ordinary([wanted])) and _equal_by_algebra(given, wanted)
    if has_variable(wanted_name) and not _NAME.fullmatch(wanted_name):  # an equation, as of a circle
        return bool(name) and _equal_by_algebra(given, wanted)
    if name and wanted_name and has_variable(wanted_name) and _squeezed(name) != _squeezed(wanted_name):
        if has_variable(reference):
            return _equal_by_algebra(given, wanted)
        if has_variable(name):
            return False
    # Of `1/3 ≈ 0.33`, one side counts: the one that is written as the reference is.
    reference = _rounded_or_exact(reference, rounded=False)
    answer = _rounded_or_exact(answer, rounded=bool(re.fullmatch(r"[-\d.,% ]+", reference)))
    return _same_value(answer, reference)


def _rounded_or_exact(text: str, rounded: bool) -> str:
    sides = [side.strip() for side in text.split(r"\approx")]
    return sides[-1] if rounded or (_NAME.fullmatch(sides[0]) and has_variable(sides[0])) else sides[0]


def _equal_by_algebra(given: Expression, wanted: Expression) -> bool:
    return are_equal(_latex(given.text), _latex(wanted.text))


def _same_value(answer: str, reference: str) -> bool:
    texts = [text.removesuffix("%").strip() for text in (answer, reference)]
    given, wanted = numbers = [read_rational(text) for text in texts]
    percents = [text.endswith("%") for text in (answer, reference)]
    if given is not None and wanted is not None:
        if percents[0] == percents[1]:
            return given == wanted or _differ_as_floats(texts, given, wanted)
        percent, bare = (given, wanted) if percents[0] else (wanted, given)
        # "What percentage?" is answered with and without the sign, but a bare 0.5 is a share.
        return percent == 100 * bare or (percent == bare and abs(bare) >= 1)
    if any(number is None and _CODE.fullmatch(text) for text, number in zip(texts, numbers, strict=True)):
        return _code(answer) == _code(reference)
    if any(number is not None for number in numbers) and has_variable(texts[given is not None]):
        return False
    pairs = zip(texts, numbers, percents, strict=True)
    return are_equal(*(_latex(text, number, percent) for text, number, percent in pairs))


def _differ_as_floats(texts: Sequence[str], first: Fraction, second: Fraction) -> bool:
    """Return whether one is the other as a program prints it, as 0.30000000000000004 is 0.3."""
    printed = [bool(_FLOAT.fullmatch(text)) and len(text.lstrip("-0.")) > 15 for text in texts]
    return printed[0] != printed[1] and abs(first - second) <= abs(second) / 10**15 and second.denominator > 1


def _code(text: str) -> list[str]:
    return [part.lstrip("0") for part in re.split(r"(\D)", re.sub("[{}]", "", text))]


def _squeezed(text: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)", "", text)


def _latex(text: str, number: Fraction | None = None, percent: bool = False) -> str:
    if number is not None:
        text = rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    # Between brackets a comma separates members, and not thousands.
    if re.search(r"[(\[]|\\\{", text):
        text = text.replace(",", ", ")
    text = text.replace("%", r"\%").replace("\N{DEGREE SIGN}", r"^\circ")
    return rf"\frac{{{text}}}{{100}}" if percent else text
