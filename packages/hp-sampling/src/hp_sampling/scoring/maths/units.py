"""The units after a number. They are not converted, but two that are known must agree."""

import re

_NAMES = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "inch": "inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram kilo",
    "oz": "ounce",
    "lb": "pound",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "day": "",
    "week": "",
    "month": "",
    "year": "yr",
    "mi/h": "mph",
    "km/h": "kph kmh",
    **dict.fromkeys(("kb", "mb", "gb", "tb", "kw", "kwh", "hz", "khz", "mhz", "ghz", "ohm"), ""),
    "dollar": "usd",
    "euro": "eur",
    "cent": "",
    "am": "a.m",
    "pm": "p.m",
}
SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in (symbol, *names.split())}
SYMBOLS |= {f"{name}s": symbol for name, symbol in SYMBOLS.items() if len(name) > 1 and name.isalpha()}

SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"\u4e07": 10**4, "\u842c": 10**4, "\u4ebf": 10**8, "\u5104": 10**8}
SCALE = rf" ?(?:{'|'.join(SCALES)})(?![a-z])"

_POWER = r"\^\{-?\d++\}"
_KNOWN = "|".join(map(re.escape, sorted(SYMBOLS, key=len, reverse=True)))
# A capital after a space is a unit of physics, and so is a word with a power. `R^2` and `mv^2` are formulas.
_ONE = rf"(?:(?i:{_KNOWN})|(?<=[ /\u00b0])[A-Z](?!\^)|(?<= )[a-zA-Z]{{4,20}}(?=\^))(?![a-zA-Z])(?:{_POWER})?"
UNIT = re.compile(
    rf"(?: ?\u00b0)?(?: ?(?:(?:square|sq\.?|cubic) )?{_ONE}"
    rf"(?:(?: ?/ ?| ?\\cdot ?| (?=[a-z]+[/^])){_ONE}){{0,4}})?"
)


def differ(first: str, second: str) -> bool:
    """Return whether two matches of `UNIT` are different units. One that is left out may be any."""
    (names, powers), (other_names, other_powers) = _parts(first), _parts(second)
    if powers and other_powers and powers != other_powers:
        return True
    # "Miles" may go on with "an hour", and "meters" with "squared".
    return any(one != other for one, other in zip(names, other_names, strict=False))


def _parts(unit: str) -> tuple[list[str], list[str]]:
    powers = re.findall(r"-?\d+", re.sub(r"\bsq(uare)?\b", "2", unit).replace("cubic", "3"))
    words = re.findall(r"[ap]\.m|[a-z]+", unit.lower())
    return [name for word in words if word in SYMBOLS for name in SYMBOLS[word].split("/")], powers
