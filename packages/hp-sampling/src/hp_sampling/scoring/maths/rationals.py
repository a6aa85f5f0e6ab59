"""Reads the ordinary ways to write a number exactly, so that most answers need no algebra."""

import re
from fractions import Fraction

from hp_sampling.scoring.maths.units import SCALE, SCALES

_DIGITS = r"[\d.,]++(?: \d{3}(?![\d/]))*+(?:[.,]\d++)?"
_FORMS = re.compile(
    rf"""(?P<sign>[-+]?)\ ?
    (?: (?:(?P<whole>\d++)(?:\ |(?=\\)))?
        (?: \\frac\ ?\{{(?P<over>-?[\d.,]++)\}}\ ?\{{(?P<under>-?[\d.,]++)\}}
          | (?P<left>[\d.,]++)\ ?/\ ?(?P<right>-?[\d.,]++) )
      | (?P<fixed>\d*+\.\d*+)\\overline\{{(?P<period>\d++)\}}
      | (?P<digits>{_DIGITS.replace(" ", "[ ]")})
        (?:[eE](?P<e>[-+]?\d{{1,3}})|\ ?(?:\\times|\\cdot|\*)\ ?10\^\{{(?P<power>-?\d{{1,3}})\}})?
    )(?P<scale>{SCALE.replace(" ", "[ ]")})?""",
    re.X,
)
_LONGEST = 2000  # Python refuses to read much longer integers.


def read_rational(text: str) -> Fraction | None:
    """Return the value of an integer, a decimal, a fraction or a number in scientific notation."""
    if text[:1] + text[-1:] in ("()", "{}") and "," not in text:
        text = text[1:-1].strip()
    if len(text) > _LONGEST or not (form := _FORMS.fullmatch(text)):
        return None
    try:
        if form["digits"]:
            value = _decimal(form["digits"]) * Fraction(10) ** int(form["e"] or form["power"] or 0)
        elif form["period"]:
            shift = 10 ** len(form["fixed"].partition(".")[2]) * (10 ** len(form["period"]) - 1)
            value = Fraction(f"0{form['fixed']}0") + Fraction(int(form["period"]), shift)
        else:
            share = _decimal(form["over"] or form["left"]) / _decimal(form["under"] or form["right"])
            value = int(form["whole"] or 0) + share
    except (ValueError, ZeroDivisionError):
        return None
    if form["scale"]:
        value *= SCALES[form["scale"].strip()]
    return -value if form["sign"] == "-" else value


def _decimal(digits: str) -> Fraction:
    """Read digits in which a comma is the decimal point, unless it can separate thousands."""
    digits = digits.replace(" ", "")
    if re.fullmatch(r"-?[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d+)?", digits):
        return Fraction(digits.replace(",", ""))
    if "," in digits or re.fullmatch(r"-?[1-9]\d{0,2}(?:\.\d{3}){2,}", digits):
        return Fraction(digits.replace(".", "").replace(",", "."))
    return Fraction(digits)
