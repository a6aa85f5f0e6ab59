"""Numbers in answers."""

import re
from decimal import Decimal

# A hyphen after a word or a number is no sign, and commas group digits in threes.
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_FINAL_NUMBER = re.compile(rf"(?:\A|####|\\boxed\{{|(?i:answer)(?: is)?:?)\s*\$?{_NUMBER.pattern}[}}$.%]*\Z")


def same_number(answer: str, reference: str) -> bool:
    """Return whether two texts end on the same number."""
    return _last_number(answer) == _last_number(reference)


def has_number(reference: str) -> bool:
    """Return whether a reference has a number to compare with."""
    return _last_number(reference) is not None


def is_number(reference: str) -> bool:
    """Return whether a reference is a number, or ends on a marked one."""
    return bool(_FINAL_NUMBER.search(reference))


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("-$", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
