"""The program behind `algebra.py`. It reads pairs of expressions as JSON lines, and says if each is equal."""

import faulthandler
import json
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

# Its removal of units would take the variable off `2h` or `a + b t`.
_LATEX = LatexExtractionConfig(
    normalization_config=LatexNormalizationConfig(units=False, malformed_operators=True, boxed="last")
)
_DIGITS, _LARGEST_EXPONENT = 500, 100_000


def _equal(answer: str, reference: str) -> bool:
    given, wanted = _parsed(answer), _parsed(reference)
    if _is_huge(given) or _is_huge(wanted):
        return bool(given == wanted)
    given, wanted = _exact(given), _exact(wanted)
    if isinstance(given, sympy.Rel) and isinstance(wanted, sympy.Rel) and given != wanted:
        # Math-Verify compares solutions, by which any two equations without one are equal.
        ratio = sympy.simplify((given.lhs - given.rhs) / (wanted.lhs - wanted.rhs))
        if not (ratio.is_number and ratio.is_finite and ratio.is_nonzero):
            return False
    return bool(
        verify(wanted, given, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None)
    )


def _parsed(latex: str) -> Any:
    (expression,) = parse(rf"\boxed{{{latex}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)
    return expression.as_immutable() if isinstance(expression, sympy.MatrixBase) else expression


def _is_huge(expression: Any) -> bool:
    """Return whether a power or a factorial is too large to compute, as in 9^9^9^9."""
    for part in sympy.postorder_traversal(expression):
        if isinstance(part, sympy.Pow | sympy.factorial):
            size = part.args[-1]
            if size.is_number and abs(size.evalf()) > _LARGEST_EXPONENT:
                return True
    return False


def _exact(expression: Any) -> Any:
    """Replace decimals, which Math-Verify would round, and percent signs, which it would ignore."""
    decimals = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    percents = {sign: sign.args[0] for sign in expression.atoms(sympy.UnevaluatedExpr)}
    return expression.xreplace(decimals | percents)


def _serve(seconds: float) -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    _parsed(r"\frac{\sqrt{2}}{x} + (1)")  # The parser's slow start is no part of a comparison's time.
    with Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin:
            # This watchdog needs no interpreter lock, so it ends any computation, also without a parent.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            try:
                equal = _equal(*json.loads(line))
            except Exception:  # What cannot be parsed is not equal, and SymPy raises errors of all kinds.
                equal = False
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(equal), file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
