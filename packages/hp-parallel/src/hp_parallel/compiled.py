"""Blocks through Inductor. Equal blocks share one compilation, which serves every length."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hp_kernels import AttentionRange, SelfCheck, require_close, require_compiler
from hp_mesh import Axis, MeshContext
from hp_parallel import _compat
from hp_parallel.activation_checkpoint import keeping_costly
from hp_parallel.wrapping import hidden_input, with_hidden_input, wrap_forward

Forward = Callable[..., Any]
_BACKEND = "inductor"
_OFF = "compiled blocks are off, which is slower"
# Each kind of layer has a graph for training and one for evaluation.
_MAX_GRAPHS = 24


def compile_blocks(
    blocks: Sequence[nn.Module], checkpointing: Literal["none", "selective", "full"], mesh: MeshContext
) -> None:
    """Compile the blocks with their activation checkpointing. Every rank calls it, also one without blocks.

    Hooks on a block, such as FSDP's, stay outside. One that is later put inside it may never run.
    """
    works = compiler_works(mesh)
    compiler = _BlockCompiler(
        [axis for axis in (mesh.tp, mesh.cp) if axis.size > 1], any(map(_has_fp8, blocks))
    )
    for block in blocks:
        # Selective checkpointing by hooks is a dispatch mode, under which nothing is compiled.
        if checkpointing != "none":
            wrap_forward(block, _checkpointed_selectively if checkpointing == "selective" else _checkpointed)
        if works:
            wrap_forward(block, compiler.run, block)


def compiler_works(mesh: MeshContext) -> bool:
    """Return whether every rank can compile for its device, and warn if not. Every rank calls it."""
    return SelfCheck(_OFF, _try_compiler).decide(mesh.device, ranks=mesh)


def _checkpointed(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _checkpointed_selectively(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, context_fn=keeping_costly, **kwargs)


def _block(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _compile(function: Forward, *, rounds_as_eager: bool = False) -> Forward:
    options: Any = _compat.inductor_options(rounds_as_eager=rounds_as_eager) if _BACKEND == "inductor" else {}
    options |= _compat.alike_replaced_forwards()
    return torch.compile(function, backend=_BACKEND, dynamic=True, fullgraph=True, options=options)


def _try_compiler(device: torch.device) -> None:
    """Compile a tiny function. This finds a machine without a compiler while all ranks can still agree."""
    require_compiler()
    x = torch.arange(8.0, device=device)
    require_close("compiled code", [_compile(lambda x: x.cos() + 1)(x)], [x.cos() + 1], 1e-3)


class _BlockCompiler:
    """Runs blocks compiled. Each one's first call with gradients, and without, is compared with eager.

    The ranks along `axes` run a block together, with collectives inside it, so they decide together.
    No other rank is sure to be in a block at that time, and none communicates with them there.
    """

    def __init__(self, axes: Sequence[Axis], has_fp8: bool) -> None:
        # Without eager code's roundings to bf16, FP8's casts move a block's gradients by over a tenth.
        self._graphs, self._axes = _compile(_block, rounds_as_eager=has_fp8), axes
        # Making these takes longer than a small block does.
        self._settings = _compat.dynamo_settings(max_graphs=_MAX_GRAPHS), _compat.independent_sizes()
        self._checked, self._on = set[tuple[nn.Module, bool]](), True

    def run(self, forward: Forward, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call the block's `forward`, compiled unless that has failed."""
        hidden = hidden_input(args, kwargs)
        # A single token would be compiled apart.
        if not (torch.is_tensor(hidden) and hidden.is_floating_point() and hidden.shape[:-1].numel() > 1):
            return forward(*args, **kwargs)
        if self._on and (case := (block, torch.is_grad_enabled())) not in self._checked:
            self._on = self._check(forward, block, args, kwargs)
            self._checked.add(case)
        if self._on:
            # One needless gradient, in LoRA's first block, costs less than a graph of its own.
            if torch.is_grad_enabled() and not hidden.requires_grad and _learns(block):
                args, kwargs = with_hidden_input(args, kwargs, hidden.detach().requires_grad_())
            try:
                return self._compiled(forward, *args, **kwargs)
            except _compat.too_many_graphs_error() as error:
                # Ranks that share a block see the same shapes, so they get here together.
                self._on = _decide(error)
            except _compat.compile_error() as error:
                self._on = self._fall_back_alone(error)
        return forward(*args, **kwargs)

    def _compiled(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _with_any_ranges(argument) for name, argument in kwargs.items()}
        with self._settings[0], self._settings[1]:
            return self._graphs(forward, *args, **kwargs)

    def _check(
        self, forward: Forward, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        training = torch.is_grad_enabled()
        hidden = hidden_input(args, kwargs).detach().requires_grad_(training)
        args, kwargs = with_hidden_input(args, kwargs, hidden)
        learned = [hidden, *(parameter for parameter in block.parameters() if parameter.requires_grad)]

        def output_of(run: Forward) -> Tensor:
            with torch.random.fork_rng([] if hidden.is_cpu else [hidden.device]):
                out = run(*args, **kwargs)
            return out if isinstance(out, Tensor) else out[0]

        def with_gradients(out: Tensor) -> list[Tensor]:
            generator = torch.Generator(out.device).manual_seed(0)
            grad_output = torch.randn(out.shape, generator=generator, device=out.device, dtype=out.dtype)
            if not training:
                return [out.detach()]
            return [out.detach(), *torch.autograd.grad(out, learned, grad_output, materialize_grads=True)]

        expected, failure = with_gradients(output_of(forward)), None
        try:
            # The backward is compiled now too, so that every compile error comes before any collective.
            with _compat.compiling_backward_at_once():
                out = output_of(partial(self._compiled, forward))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler can fail in any way
            failure = error
            output_of(forward)  # the other ranks are waiting in the block's collectives
        if not _decide(failure, self._axes):
            return False
        try:
            found = with_gradients(out)
        except Exception as error:
            return self._fall_back_alone(error)
        compare = partial(_compare, found, expected, _tolerance(block, hidden.dtype))
        return SelfCheck(_OFF, compare).decide(ranks=self._axes)

    def _fall_back_alone(self, error: Exception) -> bool:
        """Turn compilation off, or raise on a rank with peers: eager code may run other collectives."""
        if self._axes:
            error.add_note(
                "A compiled block failed on this rank. TORCH_COMPILE_DISABLE=1 runs all uncompiled."
            )
            raise error
        return _decide(error)


def _with_any_ranges(argument: Any) -> Any:
    """Where a dataclass holds attention's ranges, keep their number out of the graph's guards."""
    if not dataclasses.is_dataclass(argument) or isinstance(argument, type):
        return argument
    # Detached, a view no longer brings its base's size into the guards.
    ranges = {
        name: held.detach()
        for name, held in vars(argument).items()
        if isinstance(held, Tensor) and held.is_cpu and held.shape[1:] == (len(AttentionRange._fields),)
    }
    for tensor in ranges.values():
        _compat.mark_any_length(tensor)
    return dataclasses.replace(argument, **ranges) if ranges else argument


def _decide(failure: Exception | None, axes: Sequence[Axis] = ()) -> bool:
    """Return whether no rank along `axes` has a failure, and warn of one that has."""

    def trial() -> None:
        if failure:
            raise failure

    return SelfCheck(_OFF, trial).decide(ranks=axes)


def _learns(block: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in block.parameters())


def _has_fp8(block: nn.Module) -> bool:
    return any(type(module).__name__ == "Float8Linear" for module in block.modules())


def _tolerance(block: nn.Module, dtype: torch.dtype) -> float:
    # Fused kernels round less often, and under FP8 a last bit can move a value by a sixteenth.
    if _has_fp8(block):
        return 0.1
    return 1e-3 if dtype == torch.float32 else 0.03


def _compare(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Compare the output, the input's gradient, and then the weights' gradients."""
    require_close("a block", found[:2], expected[:2], tolerance)
    sizes = [gradient.float().square().mean().sqrt() for gradient in expected[2:] if gradient.numel()]
    for ours, theirs in zip(found[2:], expected[2:], strict=True):
        # A gradient that should be zero, such as a key bias's, is all rounding. So the others give a floor.
        floor = 0.25 * float(sum(sizes) / len(sizes)) * theirs.numel() ** 0.5
        # These sums cancel more. In bf16, a trained model's are up to 3% apart where the output is 0.6%.
        require_close("a block's weight gradient", [ours], [theirs], 3 * tolerance, floor=floor)
