"""Finds the mathematical expressions among the words of a tidied text, each as a whole."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from hp_sampling.scoring.maths.units import SCALE, SYMBOLS, UNIT

_NUMBER = r"""
    (?: \d{1,3}(?:\.\d{3}){1,9},\d++                             # 1.234,5
      | \d{1,3}(?:,\d{2,3}){0,20},\d{3}(?!\d)(?:\.\d++)?         # 1,234.5
      | (?<!\d\ )\d{1,3}(?:\ \d{3}){1,9}(?!\d)(?:[.,]\d++)?      # 1 234,5
      | (?<!\d,)\d++,\d++(?![,.]\d)                              # 2,5
      | \d++\ \d++/\d++                                          # 2 1/2
      | \d++(?:[.:]\d++)*+(?:\.(?=\\overline))?                  # 2.5 and 9:30
      | (?<![a-zA-Z\d.])\.\d++
    )(?:[eE][-+]?\d++)?
"""
_TOKEN = re.compile(
    rf"""
      (?P<number>{_NUMBER})(?:{SCALE.replace(" ", "[ ]")})?
    | (?P<matrix>\\begin\{{(?P<kind>\w?matrix|cases|array)\}}.{{0,1000}}?\\end\{{(?P=kind)\}})
    | (?P<open>[(\[{{]|\\\{{|\\langle) | (?P<close>[)\]}}]|\\\}}|\\rangle)
    | (?P<operator>[-+*/^_=<>]|\\(?:times|cdot|div|approx)(?![a-zA-Z]))
    | (?P<symbol>\\[a-zA-Z]++|[%!|\u00b0]|(?<=\b[a-z])'(?=\())
    | (?P<letters>[a-zA-Z\u00c0-\u024f]++(?:['\u2019][a-z]++)?)
    | (?P<comma>[,;]) | (?P<space>[ ]) | (?P<other>.)
    """,
    re.S | re.X,
)
_ASIDE = re.compile(r"(?<=[\d%] )\((?:[^()a-zA-Z\\]|\\times|\\div){1,80}\)(?! ?[-+*/^=\\(])")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
_MATHEMATICS = re.compile(r"\d|\\(?:pi|infty|frac|sqrt|begin)|[a-z] ?[-+*^=] ?\\?[a-z]")
_SHORT_WORDS = {"st", "nd", "rd", "th", "or", "and", "to", "is", "of", "in", "so", "if", "the", "per", "for"}


@dataclass(frozen=True)
class Expression:
    """A piece of mathematics, and the unit after it. `start` and `end` are the place of both in the text."""

    text: str
    unit: str
    start: int
    end: int


def has_variable(text: str) -> bool:
    """Return whether an expression has a letter that is no constant and no part of a command."""
    return bool(re.search("[a-df-hj-zA-DF-Z]", _COMMAND.sub("", text)))


def find_expressions(text: str) -> list[Expression]:
    """Return the expressions in order. The members of a list without brackets each are one."""
    found: list[Expression] = []
    for run in _runs(text):
        for tokens in _members(run):
            done = found[-1].end if found else 0
            tokens = _trimmed([token for token in tokens if token.start() >= done])
            if tokens and _MATHEMATICS.search(text, tokens[0].start(), tokens[-1].end()):
                found.append(_with_unit(tokens))
    return found


def _runs(text: str) -> Iterator[list[re.Match[str]]]:
    """Yield the stretches of tokens between words."""
    run: list[re.Match[str]] = []
    arguments = 0  # how many braces of LaTeX are open, in which all letters are variables
    for token in _TOKEN.finditer(text):
        if token[0] == "{" and (arguments or (run and run[-1][0][0] in "\\^_}]")):
            arguments += 1
        elif token[0] == "}" and arguments:
            arguments -= 1
        if token.lastgroup == "other" or (token["letters"] and not arguments and not _is_variable(token)):
            yield run
            run, arguments = [], 0
        elif not token["space"]:
            run.append(token)
    yield run


def _is_variable(token: re.Match[str]) -> bool:
    letters, text = token[0], token.string
    before, after = text[max(token.start() - 3, 0) : token.start()], text[token.end() : token.end() + 3]
    if not letters.isascii():
        return False
    if len(letters) == 1:
        if re.search(r"\d $", before) and re.match(" [a-z]{2}", after):  # a word, as in "18 y no"
            return False
        if letters in "aAI" and re.match(" [a-zA-Z\\d]", after):
            return bool(re.search(r"[\d}]$|[-+*/^=] ?$", before))
        return not re.match(r"\.[a-z]\b|-[a-z]{2}", after)
    if len(letters) > 3 or letters.lower() in SYMBOLS or letters.lower() in _SHORT_WORDS:
        return False
    # A product such as `xy` is told from a word by what it touches.
    glued = re.search(r"[\d}]$", before) or re.match(r"[+^]", after)
    return bool(glued or (len(letters) == 2 and (re.search(r"[-+] ?$", before) or after[:2] == " +")))


def _members(run: list[re.Match[str]]) -> Iterator[list[re.Match[str]]]:
    """Split a run at commas, between numbers, and at brackets that belong to the sentence."""
    closes: dict[int, int] = {}
    opened = []
    for at, token in enumerate(run):
        if token["open"]:
            opened.append(at)
        elif token["close"] and opened:
            closes[opened.pop()] = at
    member: list[re.Match[str]] = []
    at = 0
    while at < len(run):
        token, end = run[at], closes.get(at, at) + 1
        stray = (token["open"] or token["close"]) and at not in closes
        if stray or token["comma"] or _ASIDE.match(token.string, token.start()):
            yield member
            member = []
        elif token["number"] and _is_complete(member):
            yield member
            member = [token]
        else:
            member += run[at:end]
        at = end
    yield member


def _is_complete(member: list[re.Match[str]]) -> bool:
    """Return whether a further number begins anew, as after `17` or `3 h`, and not after `\\log_2`."""
    if len(member) == 2 and member[1][0] in SYMBOLS:
        return bool(member[0]["number"])
    return bool(member and member[-1]["number"]) and [token[0] for token in member[-2:-1]] != ["_"]


def _trimmed(tokens: list[re.Match[str]]) -> list[re.Match[str]]:
    """Drop the operators at both ends, but for a sign. A hyphen after a word is no sign."""
    start, end = 0, len(tokens)
    while start < end and (tokens[start]["operator"] or tokens[start][0] in "%!"):
        token = tokens[start]
        if token[0] in "-<>" and not re.match("[a-zA-Z]", token.string[max(token.start() - 1, 0)]):
            break
        start += 1
    while start < end and tokens[end - 1]["operator"]:
        end -= 1
    return tokens[start:end]


def _with_unit(tokens: list[re.Match[str]]) -> Expression:
    text, start, end = tokens[0].string, tokens[0].start(), tokens[-1].end()
    # A unit of one letter has passed for a variable, if it is the only one after the last equals sign.
    side = max((at + 1 for at, token in enumerate(tokens) if token[0] in ("=", r"\approx")), default=0)
    for at in range(side + 1, len(tokens)):
        if tokens[at]["letters"] or tokens[at][0] == "\N{DEGREE SIGN}":
            unit = UNIT.match(text, tokens[at - 1].end())
            follows_number = tokens[at - 1]["number"] or tokens[at - 1][0] in ("}", r"\pi")
            if unit and unit.end() >= end and follows_number and not tokens[side]["letters"]:
                end = unit.start()
            break
    unit = UNIT.match(text, end)
    return Expression(text[start:end], unit[0].strip() if unit else "", start, unit.end() if unit else end)
