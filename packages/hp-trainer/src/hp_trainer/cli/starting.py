"""How a command gets through its slow imports."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hp_base import unbreakable_output


@contextmanager
def starting(what: str, *, aside: bool = False) -> Iterator[None]:
    """Say what the imports in the block are for, on stderr if stdout is for a program to read.

    What they make lives as long as the process, so the garbage collector never walks it, not even at exit.
    """
    if "torch" in sys.modules:
        yield
        return
    # torchrun's ranks leave that to their launcher, and Slurm's to the first.
    if "TORCHELASTIC_RUN_ID" not in os.environ and os.environ.get("RANK", "0") == "0":
        with unbreakable_output():
            print(f"loading {what} ...", file=sys.stderr if aside else sys.stdout, flush=True)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def starting_to_generate(*, aside: bool) -> Iterator[None]:
    with starting("PyTorch and the model", aside=aside):
        from hp_kernels import build_ahead

        build_ahead()
        yield
