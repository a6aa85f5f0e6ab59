"""Each CUDA kernel becomes one that checks what CUDA would, and runs the CPU's on the same memory."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hp_testkit.cuda import streams
from hp_testkit.cuda.graphs import rerun
from hp_testkit.cuda.memory import block_of, follow_host, is_pinned, on_card, on_host
from hp_testkit.cuda.state import CPU, count_launch, count_wait, state

_NO_LAUNCH = {"empty", "empty_strided", "resize_"}
_READ_BY_THE_HOST = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}
_libraries: dict[str, torch.library.Library] = {}
generators: dict[int, torch.Generator] = {}  # those that were made for the card


def register(op: Any, kernel: Callable[..., Any], key: str = "CUDA") -> None:
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
    with warnings.catch_warnings(action="ignore"):
        _libraries[op.namespace].impl(op, kernel, key, allow_override=True)


def replace_kernel(op: Any, compute: Callable[..., Any] | None = None, launches: int = 1) -> None:
    """Let `compute`, or else the operator itself, do its work on the host."""
    made: list[_Kernel] = []  # Few of the thousands of operators are ever called.

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not made:
            made.append(_Kernel(op, compute, launches))
        below = torch._C._AutoDispatchBelowADInplaceOrView()
        with below, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return made[0](args, kwargs)

    register(op, kernel)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return (
        type(value)(_mapped(one, change) for one in value) if type(value) in (list, tuple) else change(value)
    )


class _Kernel:
    def __init__(self, op: Any, compute: Callable[..., Any] | None, launches: int) -> None:
        self._launches = launches
        self._op, self._compute, self._name = op, compute, op._schema.name.partition("::")[2]
        arguments = op._schema.arguments
        self._names = [one.name for one in arguments]
        self._written = {one.name for one in arguments if one.alias_info and one.alias_info.is_write}
        if op.namespace == "c10d":  # Their schemas do not say.
            self._written = set(self._names[:1])
        self._tensors = [at for at, one in enumerate(arguments) if str(one.type) == "Tensor"]

    def __call__(self, args: Any, kwargs: dict[str, Any]) -> Any:
        streams.current_stream().advance()
        pairs: list[tuple[Tensor, Tensor, bool]] = []

        def to_host(key: str, value: Any) -> Any:
            if isinstance(value, Tensor) and value.is_cuda:
                pairs.append((value, on_host(value), key in self._written))
                return pairs[-1][1]
            self._check_beside_the_card(key, value)
            return CPU if isinstance(value, torch.device) else value

        on_cpu = [_mapped(one, partial(to_host, key)) for key, one in zip(self._names, args, strict=False)]
        keywords = {key: _mapped(one, partial(to_host, key)) for key, one in kwargs.items()}
        for own, _, writes in pairs:
            block_of(own).accesses.use(self._name, writes=writes)
            if state.capture:
                state.capture.will_use(block_of(own), writes=writes)
        # A number that stood for a tensor arrives as a number, which only another overload takes.
        numbers = any(isinstance(args[at], int | float) for at in self._tensors if at < len(args))
        op = self._compute or (self._op.overloadpacket if numbers else self._op)
        op = partial(_in_fp32, op) if self._name in _MATMULS and not self._compute else op
        result = op(*on_cpu, **keywords)
        # The caller waits for a message, and gloo allows only one wait.
        if self._op.namespace == "c10d" and self._name not in ("send", "recv_"):
            _finish(result)
        self._count(args, kwargs)
        return self._results(result, pairs, args, partial(op, *on_cpu, **keywords))

    def _check_beside_the_card(self, key: str, value: Any) -> None:
        name = self._name
        if isinstance(value, Tensor) and value.is_cpu and "copy" not in name:
            if name in _INDEXING and key == "self":
                raise RuntimeError(
                    "indices should be either on cpu or on the same device as the indexed tensor"
                )
            if (value.ndim or key in self._written) and not (name in _INDEXING and key == "indices"):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
                )
        if isinstance(value, torch._C.Generator) and value._cdata not in generators:  # type: ignore[attr-defined]
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({name})")

    def _count(self, args: Any, kwargs: dict[str, Any]) -> None:
        name = self._name
        if name not in _NO_LAUNCH:
            count_launch(name, self._launches)
        if name in ("copy_", "_foreach_copy_"):
            both = [args[:2]] if name == "copy_" else zip(*args[:2], strict=True)
            for target, source in both:
                if target.is_cuda != source.is_cuda and source.numel():
                    _transfer(target, source, blocking=not (len(args) > 2 and args[2]))
        elif name in _INDEXING:
            indices = [index for index in args[1] if index is not None]
            # One mask and one value become `masked_fill_`.
            fills = (
                name != "index"
                and len(indices) == 1
                and not (isinstance(args[2], Tensor) and args[2].is_cuda)
            )
            if any(index.is_cpu or (index.dtype == torch.bool and not fills) for index in indices):
                streams.host_waits("a host or boolean index")
        elif name in _READ_BY_THE_HOST or (name == "repeat_interleave" and kwargs.get("output_size") is None):
            streams.host_waits(name)
        elif name in _MATMULS:
            for usage in state.counters:
                usage.matmuls[args[1].dtype] += 1

    def _results(self, result: Any, pairs: list[tuple[Tensor, Tensor, bool]], args: Any, again: Any) -> Any:
        given = {id(host): own for own, host, _ in pairs} | {id(one): one for one in args[:1]}
        storages = {id(block_of(own).host): own.untyped_storage() for own, _, _ in pairs}
        for own, host, writes in pairs:
            if writes and (own.shape, own.stride()) != (host.shape, host.stride()):
                follow_host(own.untyped_storage())
                torch.ops.aten.as_strided_(own, host.shape, host.stride(), host.storage_offset())
        returned, made = list[Tensor](), list[Any]()

        def to_card(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            returned.append(value)
            if id(value) in given:
                return given[id(value)]
            own = on_card(value, storages.get(id(value.untyped_storage())))
            if id(value.untyped_storage()) not in storages:
                storages[id(value.untyped_storage())] = own.untyped_storage()
                made.append(block_of(own))
                if self._name not in _NO_LAUNCH:
                    made[-1].accesses.use(self._name, writes=True)
            return own

        found = _mapped(result, to_card)
        if state.capture:
            state.capture.record(rerun(again, returned), made)
        return found


def _in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Tensor cores sum in fp32 too, and most CPUs are slow in 16 bits."""
    out = kwargs.get("out", args[0] if op.__name__.partition(".")[0].endswith("_") else None)
    if args[1].itemsize != 2 or (out is not None and not out.numel()):
        return op(*args, **kwargs)
    if any(isinstance(one, Tensor) and one.dtype != args[1].dtype for one in (*args, out)):
        raise RuntimeError(f"expected the tensors of {op.__name__} to have the same dtype")
    widened = (one.float() if isinstance(one, Tensor) else one for one in args)
    product = op(*widened, **kwargs | ({"out": kwargs["out"].float()} if "out" in kwargs else {}))
    return product.to(args[1].dtype) if out is None else out.copy_(product)


def _transfer(target: Tensor, source: Tensor, *, blocking: bool) -> None:
    upload = target.is_cuda
    for usage in state.counters:
        usage.uploaded += target.nbytes * upload
        usage.downloaded += target.nbytes * (not upload)
    host = source if upload else target
    if not blocking and is_pinned(host):
        streams.begin_transfer(host, upload=upload)
    elif blocking or not upload:
        streams.host_waits("a blocking upload" if upload else "a download")
    elif state.capture:  # Otherwise the driver copies pageable memory aside, and returns.
        count_wait("an upload from pageable memory")


def _finish(result: Any) -> None:
    """gloo works on a thread. Waiting here orders a collective as NCCL orders one that is not `async_op`."""
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject):
        torch.distributed.Work.unbox(work).wait()
