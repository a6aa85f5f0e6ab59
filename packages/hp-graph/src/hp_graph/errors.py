"""Why a function cannot be captured, said at the user's own line."""

import os
import traceback
from pathlib import Path

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from hp_base import first_line
from hp_graph._compat import DataDependentOutputException, DynamicOutputShapeException

_LIBRARY_PATHS = (*(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__)), "<")
_DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)


class CaptureError(RuntimeError):
    """No graph reproduces this code. The message gives the place, the cause and the fix."""


def as_capture_error(error: Exception) -> CaptureError:
    """Return a CaptureError that explains `error` at the last line of the user's code that it passed."""
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARY_PATHS)
    ]
    place = f"{frames[-1].filename}, line {frames[-1].lineno} (`{frames[-1].line}`)" if frames else "the step"
    if isinstance(error, _DATA_DEPENDENT) or "_local_scalar_dense" in str(error):
        return CaptureError(
            f"{place} cannot be captured: a Python value or a shape depends on a tensor's values.\n"
            "Keep it a tensor of a fixed shape, as with torch.where or a mask, or compute it outside."
        )
    cause = first_line(error, named=True)
    return CaptureError(
        f"{place} cannot be captured: {cause}\nCheck that it runs eagerly, on PyTorch's operators alone."
    )
