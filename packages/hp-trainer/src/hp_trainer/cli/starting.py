"""What a command does before its slow imports."""

import os
import sys

from hp_base import unbreakable_output


def starting(what: str, *, aside: bool = False) -> None:
    """Say what the next silent seconds are for, on stderr if stdout is for a program to read."""
    # A rank leaves this to its launcher.
    if "torch" not in sys.modules and "TORCHELASTIC_RUN_ID" not in os.environ:
        with unbreakable_output():
            print(f"loading {what} ...", file=sys.stderr if aside else sys.stdout, flush=True)


def starting_to_generate(*, aside: bool) -> None:
    starting("PyTorch and the model", aside=aside)
    from hp_kernels import build_ahead

    build_ahead()
