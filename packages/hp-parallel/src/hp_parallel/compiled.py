"""Blocks through Inductor. Equal blocks share one compilation, which serves every length."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._dynamo.decorators import mark_unbacked
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint

from hp_kernels import AttentionRange
from hp_parallel.activation_checkpoint import keeping_costly
from hp_parallel.wrapping import hidden_input, with_hidden_input, wrap_forward

Forward = Callable[..., Any]
_BACKEND = "inductor"
# For each kind of layer: learning and evaluating, with and without an input that needs a gradient.
_MOST_GRAPHS = 24


def compile_blocks(blocks: Sequence[nn.Module], recomputation: Literal["none", "selective", "full"]) -> None:
    """Hooks on a block, such as FSDP's, stay outside. One that is later put inside it may never run."""
    compiler = _Compiler()
    for block in blocks:
        # Selective recomputation by hooks is a dispatch mode, under which nothing is compiled.
        if recomputation != "none":
            wrap_forward(block, _keeping_costly if recomputation == "selective" else _recomputed)
        wrap_forward(block, compiler.run)


def _recomputed(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _keeping_costly(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, context_fn=keeping_costly, **kwargs)


def _block(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class _Compiler:
    """The first call, and the first that learns, are compared with the uncompiled block."""

    def __init__(self) -> None:
        # With torch's own generator, dropout draws what it draws uncompiled.
        options: Any = {"fallback_random": True} if _BACKEND == "inductor" else None
        self._graphs = torch.compile(_block, backend=_BACKEND, dynamic=True, fullgraph=True, options=options)
        self._checked, self._on = set[bool](), True

    def run(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_input(args, kwargs)
        # A single token would be compiled apart.
        if not (torch.is_tensor(hidden) and hidden.is_floating_point() and hidden.shape[:-1].numel() > 1):
            return forward(*args, **kwargs)
        if self._on and torch.is_grad_enabled() not in self._checked:
            self._checked.add(torch.is_grad_enabled())
            self._check(forward, args, kwargs)
        if self._on:
            try:
                return self._compiled(forward, *args, **kwargs)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                self._turn_off(_first_line(error))
        return forward(*args, **kwargs)

    def _compiled(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _with_any_ranges(argument) for name, argument in kwargs.items()}
        limits = torch._dynamo.config.patch(
            recompile_limit=_MOST_GRAPHS,
            specialize_float=True,
            # With the `kernels` package installed, attention sets a context variable and puts it back.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        )
        # Otherwise sizes that happen to be equal at first are taken to be always so.
        with limits, shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self._graphs(forward, *args, **kwargs)

    def _check(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden, learning = hidden_input(args, kwargs), torch.is_grad_enabled()

        def results(run: Forward) -> list[Tensor]:
            given = hidden.detach().requires_grad_(learning)
            positional, named = with_hidden_input(args, kwargs, given)
            with torch.random.fork_rng([] if hidden.is_cpu else [hidden.device]):
                out = run(*positional, **named)
            out = out if isinstance(out, Tensor) else out[0]
            generator = torch.Generator(out.device).manual_seed(0)
            slope = torch.randn(out.shape, generator=generator, device=out.device, dtype=out.dtype)
            gradients = torch.autograd.grad(out, given, slope) if learning else ()
            return [tensor.detach().float() for tensor in (out, *gradients)]

        expected = results(forward)
        try:
            found = results(partial(self._compiled, forward))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing compiler, or any fault of one
            return self._turn_off(_first_line(error))
        # Fused kernels round less often, and under FP8 a last bit can move a value by a sixteenth.
        tolerance = 1e-3 if hidden.dtype == torch.float32 else 0.1
        if not all((a - b).norm() <= tolerance * b.norm() for a, b in zip(found, expected, strict=True)):
            self._turn_off("they give other results")

    def _turn_off(self, problem: str) -> None:
        self._on = False
        warnings.warn(f"compiled blocks are off, which is slower: {problem}", stacklevel=1)


def _with_any_ranges(argument: Any) -> Any:
    """Where a dataclass holds attention's ranges, one range alone is to be no special case."""
    if not dataclasses.is_dataclass(argument) or isinstance(argument, type):
        return argument
    # Detached, a view no longer brings its base's size into the guards.
    ranges = {
        name: held.detach()
        for name, held in vars(argument).items()
        if isinstance(held, Tensor) and held.is_cpu and held.shape[1:] == (len(AttentionRange._fields),)
    }
    for tensor in ranges.values():
        mark_unbacked(tensor, 0)
    return dataclasses.replace(argument, **ranges) if ranges else argument


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
