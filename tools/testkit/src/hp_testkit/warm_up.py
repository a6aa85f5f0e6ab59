"""Importing this does once, in the fork server, the work that each rank would otherwise repeat."""

import gc
import importlib
from contextlib import suppress

with suppress(ImportError):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # It compiles a thousand patterns.

with suppress(ImportError):
    importlib.import_module("hp_kernels").bitsandbytes()

# A rank's collector would visit, and so copy, every page of the server's.
gc.freeze()
