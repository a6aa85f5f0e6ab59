"""Why a function cannot be captured, said at the user's own line."""

import os
import traceback
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

_NOT_THE_USERS = (*(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__)), "<")
_READS = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)


class CaptureError(RuntimeError):
    """Code that no graph reproduces. The message gives the place, the cause and the fix."""


def explained(error: Exception) -> CaptureError:
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)
    ]
    place = f"{frames[-1].filename}, line {frames[-1].lineno} (`{frames[-1].line}`)" if frames else "the step"
    if isinstance(error, _READS) or "_local_scalar_dense" in str(error):
        return CaptureError(
            f"{place} cannot be captured: a Python value or a shape depends on a tensor's values.\n"
            "Keep it a tensor of a fixed shape, as with torch.where or a mask, or compute it outside."
        )
    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return CaptureError(
        f"{place} cannot be captured: {cause}\nCheck that it runs eagerly, on PyTorch's operators alone."
    )
