"""Checks on a Trainer's arguments. A bad call fails on every rank, before it has changed anything."""

import hashlib
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from hp_base import InputError, first_line
from hp_data import Sample
from hp_mesh import MeshContext

T = TypeVar("T")


def on_all_ranks(
    mesh: MeshContext, call: str, check: Callable[[], T], describe: Callable[[T], dict[str, Any]]
) -> T:
    """Run `check`, and return its result once every rank has made the same call with the same arguments.

    `describe` gives what the ranks must agree on, by name. Without this, the first collective would hang.
    """
    if mesh.size == 1:
        return check()
    try:
        result = check()
        mine = describe(result)
    except Exception as error:
        mesh.gather_objects((call, {}, first_line(error, named=True)))
        raise
    everyones = mesh.gather_objects((call, mine, None))
    first_call, first_arguments, _ = everyones[0]
    fix = "Every rank makes the same calls with the same arguments; hp divides the samples among the ranks."
    for rank, (_, _, failure) in enumerate(everyones):
        if failure:
            raise InputError(f"{call} failed on rank {rank} ({failure}).\n{fix}")
    for rank, (theirs, arguments, _) in enumerate(everyones):
        if theirs != first_call:
            raise InputError(f"rank 0 called {first_call}, and rank {rank} called {theirs}.\n{fix}")
        for name in (name for name in arguments if arguments[name] != first_arguments[name]):
            raise InputError(f"{call}: ranks 0 and {rank} passed different {name}.\n{fix}")
    return result


def check_number(name: str, value: Any, *, may_be_zero: bool) -> float:
    lowest = "0 or more" if may_be_zero else "above 0"
    if not (
        isinstance(value, Real)
        and math.isfinite(value)
        and (float(value) > 0 or (may_be_zero and value == 0))
    ):
        raise InputError(f"{name}={value!r} is impossible.\nIt should be a number, {lowest}.")
    return float(value)


def check_samples(samples: Any, vocab_size: int, max_seq_len: int, group_size: int = 1) -> list[Sample]:
    """Return the samples as a list, if the model can learn from each."""
    if not hasattr(samples, "__iter__") or isinstance(samples, str | dict):
        kind = "Sample" if isinstance(samples, Sample) else type(samples).__name__
        raise InputError(f"samples is a {kind}.\nPass the list that Trainer.encode returns.")
    samples = list(samples)
    if not samples:
        raise InputError("samples is empty.\nPass at least one sample, from Trainer.encode.")
    if type(group_size) is not int or group_size < 1 or len(samples) % group_size:
        raise InputError(
            f"{len(samples)} samples do not divide into groups of {group_size!r}.\nPass whole groups."
        )
    for index, sample in enumerate(samples):
        if fault := _fault_of(sample, vocab_size, max_seq_len):
            raise InputError(f"samples[{index}] {fault}")
    return samples  # type: ignore[no-any-return]


def _fault_of(sample: Any, vocab_size: int, max_seq_len: int) -> str | None:
    if not isinstance(sample, Sample):
        return f"is a {type(sample).__name__}, and no sample.\nPass records through Trainer.encode first."
    ids, weights = sample.input_ids, sample.weights
    arrays = isinstance(ids, np.ndarray) and isinstance(weights, np.ndarray)
    if not (arrays and ids.ndim == 1 and ids.shape == weights.shape and ids.dtype.kind in "iu"):
        return "is malformed.\nGive integer input_ids and weights as 1-D NumPy arrays of one length."
    if not weights[1:].any():
        return "has no target.\nLeave it out, or give a token after the first a weight above 0."
    if weights[0] or not (weights.min() >= 0 and np.isfinite(weights.max())):
        return "has impossible weights.\nThe first must be 0, and none negative. Put signs in a custom loss."
    if ids.min() < 0 or ids.max() >= vocab_size:
        token = ids.min() if ids.min() < 0 else ids.max()
        return f"has the token id {token}, and the model embeds {vocab_size}.\nUse the model's own tokenizer."
    if len(ids) > max_seq_len:
        return (
            f"has {len(ids)} tokens, and the limit is {max_seq_len}.\n"
            "Shorten it, or raise data.max_seq_len as far as the model's positions allow."
        )
    return None


def digest_of(samples: Sequence[Sample]) -> bytes:
    """Return a digest that changes with the samples' tokens, weights, media or order."""
    digest = hashlib.blake2b()
    for sample in samples:
        digest.update(repr((len(sample), sample.source, [one.digest for one in sample.media])).encode())
        digest.update(
            sample.input_ids.astype(np.int64).tobytes() + sample.weights.astype(np.float32).tobytes()
        )
    return digest.digest()
