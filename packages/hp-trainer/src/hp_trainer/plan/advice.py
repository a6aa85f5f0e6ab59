"""What would fit when nothing does. Each change is searched and dry-run like the job itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date

from hp_base import InputError
from hp_trainer.config.reading import Overrides, overridden
from hp_trainer.data.dataset import read_data
from hp_trainer.memory.fit import savings
from hp_trainer.plan.machines import Machines
from hp_trainer.plan.search import Candidate, Search

_MOST_DEVICES = 4096
_STILL_FALLING = 0.98  # the peak, when the devices double
_SHORTEST = 64
_LORA: Overrides = {"lora.rank": 16}
_USUAL_GPU = 80 * 2**30


@dataclass(frozen=True)
class Advice:
    """A change to the job or its devices, and the layout that then fits."""

    change: str
    machines: Machines
    candidate: Candidate  # its overrides include the change


def advise(search: Search, machines: Machines, closest: Candidate) -> Iterator[Advice]:
    """Yield the changes that make the job fit. `closest` is the layout that came nearest to fitting."""
    config, found = search.config, []
    lean: Overrides = {}
    if config.activation_checkpointing:
        lean["model.activation_checkpointing"] = "auto"
    if config.model.mlp_chunk_tokens != "auto":
        lean["model.mlp_chunk_tokens"] = "auto"
    if config.training.micro_batch_tokens != "auto" or config.training.micro_batch_size:
        lean["training.micro_batch_tokens"] = "auto"
    if lean and not closest.ruled_out:
        found.append(_with("recomputation and smaller micro-batches", search, machines, lean))
    for ladder in savings(config, search.dtype):
        # The user's own settings stay if they can.
        tries = ((saving, more) for saving in ladder for more in ([{}, lean] if lean else [{}]))
        found.append(
            next(filter(None, (_with(s.change, search, machines, more | s.keys) for s, more in tries)), None)
        )
    # Halving the precision changes the model less than quantizing it does.
    unquantized = [one for one in found if one and "model.quantization" not in one.candidate.overrides]
    if not unquantized and search.precision == "fp32":
        keys = ({} if config.lora.rank else _LORA) | {"training.precision": "bf16"}
        found.append(_with("LoRA in bf16", search, machines, keys))
    found.append(_shorter(search, machines, closest))
    found.append(_more_devices(search, machines))
    yield from filter(None, found)


def _with(change: str, search: Search, machines: Machines, keys: Overrides) -> Advice | None:
    try:
        config, data = overridden(search.config, keys), search.data
        if "data.max_seq_len" in keys:
            data = read_data(config, date.today(), search.app)
        changed = Search(config, search.app, data, search.path, machines, search.process)
        best = changed.checked(changed.ranked(machines), machines, spare=False)[0]
    except InputError:
        return None
    return Advice(change, machines, replace(best, overrides=keys | best.overrides)) if best.fits else None


def _shorter(search: Search, machines: Machines, closest: Candidate) -> Advice | None:
    """Try the first power of two at which the activations would fit, and then half of that length."""
    activations, longest = closest.parts["activations"], search.data.dataset.longest
    fitting = int(longest * min((closest.room - closest.peak + activations) / activations, 1)) - 1
    if closest.ruled_out or fitting < _SHORTEST:
        return None
    length = 1 << (fitting.bit_length() - 1)
    for tokens in (length, length // 2):
        keys: Overrides = {"data.max_seq_len": tokens, "training.micro_batch_tokens": tokens}
        change = f"samples of at most {tokens:,} tokens"
        # The user's own way with long records comes first, since `auto` splits text and loses nothing.
        if advice := _with(change, search, machines, keys) or _with(
            f"{change}, the rest of each record lost", search, machines, keys | {"data.too_long": "cut"}
        ):
            return advice
    return None


def _more_devices(search: Search, machines: Machines) -> Advice | None:
    """Double the devices until the job fits. Ranks on one CPU share its memory, so GPUs are offered there."""
    if machines.shared:
        config = overridden(search.config, {"training.device": "auto"})
        keys = {"training.device": "auto"} if search.config.training.device == "cpu" else {}
        machines = Machines.meant(config, machines.count, _USUAL_GPU, machines.network)
        search = Search(config, search.app, search.data, search.path, machines, search.process)
    else:
        keys, machines = {}, replace(machines, count=2 * machines.count)
    leanest = math.inf
    while machines.count <= _MOST_DEVICES:
        if search.least_state() <= machines.count * machines.memory:
            ranked = search.ranked(machines)
            if ranked[0].fits and (best := search.checked(ranked, machines, spare=False)[0]).fits:
                return Advice(str(machines), machines, replace(best, overrides=keys | best.overrides))
            if not ranked[0].fits and ranked[0].peak > _STILL_FALLING * leanest:
                break
            leanest = ranked[0].peak
        machines = replace(machines, count=2 * machines.count)
    return None
