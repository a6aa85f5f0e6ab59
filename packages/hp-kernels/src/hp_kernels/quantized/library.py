"""The import of bitsandbytes, which is an extra."""

import functools
import importlib
import importlib.util
import logging
import sys
from typing import Any


@functools.cache
def bitsandbytes() -> Any:
    """Return `bitsandbytes.functional`.

    Where it finds the `kernels` package, its import downloads an inference kernel from the Hub, or warns.
    Training has no use for that kernel, so the package is hidden meanwhile.
    """
    if importlib.util.find_spec("bitsandbytes") is None:
        raise ModuleNotFoundError(
            "4-bit weights and 8-bit moments need bitsandbytes.\nInstall it with: pip install bitsandbytes",
            name="bitsandbytes",
        )
    modules: dict[str, Any] = sys.modules
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), modules.get("kernels")
    modules["kernels"], disabled, logger.disabled = None, logger.disabled, True
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        logger.disabled = disabled
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})
