"""Callbacks for real processes. Each rank imports this; only rank 0 calls them."""

import time
from pathlib import Path


def dawdle(event):
    time.sleep(0.3)


def stall(event):
    time.sleep(600)


def fail(event):
    raise ValueError("the first cause")


def wait_at_gates(event):
    """Stay at the end of step N for as long as the file `gate_N` exists."""
    gate = Path(f"gate_{event.step}")
    while gate.exists():
        gate.with_suffix(".reached").touch()
        time.sleep(0.1)
