"""Rewrites the many ways to spell mathematics into one, which is LaTeX without its layout."""

import re
import unicodedata
from collections.abc import Callable

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{HYPHEN}": "-",
        "\N{FIGURE DASH}": "-",
        "\N{EN DASH}": "-",
        "\N{IDEOGRAPHIC COMMA}": ", ",
        "\N{FRACTION SLASH}": "/",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DIVISION SIGN}": r"\div ",
        "\N{PLUS-MINUS SIGN}": r"\pm ",
        "\N{SQUARE ROOT}": r"\sqrt",
        "\N{CUBE ROOT}": r"\sqrt[3]",
        "\N{GREEK SMALL LETTER PI}": r"\pi ",
        "\N{INFINITY}": r"\infty ",
        "\N{LESS-THAN OR EQUAL TO}": r"\le ",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
        "\N{NOT EQUAL TO}": r"\ne ",
        "\N{ALMOST EQUAL TO}": r"\approx ",
        "\N{UNION}": r"\cup ",
    }
)
_BREAK = "\N{RIGHTWARDS ARROW}"  # Like any character that is not mathematics, it ends an expression.
_LEADS_ON = r"(?:is|are|gets?|gives?|at|to|of|and|or)\b"
_THIN = r"(?:\\[,;: ]|[\u2009\u202f'\u2019])"


def _plain(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _fraction(match: re.Match[str]) -> str:
    numerator, denominator = _plain(match).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


_Rule = tuple[str, str | Callable[[re.Match[str]], str]]
# Unicode's normal form would join these to the number before them.
_BEFORE_NORMAL_FORM: list[_Rule] = [
    ("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+", lambda match: f"^{{{_plain(match)}}}"),
    ("[\u2080-\u2089]+", lambda match: f"_{{{_plain(match)}}}"),
    ("[\u00bc-\u00be\u2150-\u215e]", _fraction),
    ("\uff0c", ", "),
    ("(?<=\\d)\u00ba", "\N{DEGREE SIGN}"),
    (rf"(?<=\d){_THIN}(?=\d{{3}}(?!\d))", ""),
]
_AFTER_NORMAL_FORM: list[_Rule] = [
    # Markup that is no mathematics: GSM8K's calculator, tags, Markdown and arrows.
    (r"<<[^<>\n]{0,200}>>", ""),
    (r"<\|[^<>\s]{1,40}\|>|</?(?!answer>)[a-zA-Z]\w{0,30}>", _BREAK),
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))\*\*(?=-?\d|\()", "^"),
    # The last sentence's bold number is its answer.
    (r"\*\*(\\?\$?-?\d[^*\n]{0,30})\*\*(?=[^\n*=.]{0,200}+\.?\s*+\Z)", r"answer is \1"),
    (r"\*\*|__|`", ""),
    (r"[-=]>|\\(?:Rightarrow|Longrightarrow|rightarrow|implies|therefore|iff)\b", _BREAK),
    (r"(?<=[a-zA-Z:] )(?<!\bis )- (?=\$?\d)|(?<=\n) {0,8}[-*>] (?=\$?\d)", _BREAK),
    (r"(?m)^\| .*\|$", lambda row: row[0].replace("|", _BREAK) if row[0][-2] == " " else row[0]),
    (r"(?i)(?:\bnegative |(?<=\bis )minus |\Aminus |\u8d1f)(?=\$?\d)", "-"),
    # Separators within a number.
    (r"(?<![\d.])0\{,\}", "0."),
    (r"(?<=\d)(?:\{,\}|,\\! ?)(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<=\d)(?:\{:\}| : |\\!:\\!)(?=\d)", ":"),
    # Layout, and the signs of currencies.
    (r"\b(?:R|US|AU|CA|NZ|HK)\$(?= ?\d)", ""),
    (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?==)", ""),
    (r"(?<!\\)\\[()\[\]!]|\\?[$\u00a3\u00a5\u20ac\u20b9]", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|[lL]arge|rm|bf)(?![a-zA-Z])", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol) ?(?:\{([^{}]*+)\})?", r" \1"),
    (r"[^\S\n]+", " "),
    # Spellings of one thing.
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\(?:boxed|fbox) (-?[\d.]*\d)", r"\\boxed{\1}"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b", "\N{DEGREE SIGN}"),
    (r"(?<=\d) ?\\Omega\b", " ohm"),
    (r"\\%| ?(?<![a-z])per ?cent\b", "%"),
    (r"(?<![\\a-zA-Z])(?=(?:sqrt|sin|cos|tan|log|ln|exp) ?\(|pi\b)", r"\\"),
    (r"\\sqrt ?(?:\(([^()]*+)\)|(\d++))", r"\\sqrt{\1\2}"),
    (r"(?<=\d) x (?=\d)|(?<=\d)x(?=\d)", r"\\times "),
    (r"\^ ?(-?\d++(?:\.\d++)?)", r"^{\1}"),
    # An aside after the result and its noun, as in "3 bolts in all (2 blue, 1 white)".
    (rf"(\d(?: (?!{_LEADS_ON})[a-zA-Z]{{2,20}}){{1,6}}) \((?!or\b|maybe)[^()]{{1,80}}\)(?=\.?\s*+\Z)", r"\1"),
]


def tidy(text: str) -> str:
    """Return a text with its mathematics in one notation, and with `\\text{...}` as plain words."""
    for pattern, replacement in _BEFORE_NORMAL_FORM:
        text = re.sub(pattern, replacement, text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _AFTER_NORMAL_FORM:
        text = re.sub(pattern, replacement, text)
    return text.strip()
