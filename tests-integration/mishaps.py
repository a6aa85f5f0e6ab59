"""Callbacks for real processes. Each rank imports this; only rank 0 calls them."""

import time


def dawdle(event):
    time.sleep(0.3)


def stall(event):
    time.sleep(600)


def fail(event):
    raise ValueError("the first cause")
