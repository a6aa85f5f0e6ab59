"""The emulated cards catch each kind of fault, and let the right code pass."""

import pytest
import torch
import torch.nn.functional as F

from hp_testkit.cuda import DeviceFault, counting, needs_emulator, run_on

pytestmark = needs_emulator
MB = 1 << 20
aten = torch.ops.aten


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        ones(3) + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device="cuda", generator=torch.Generator())
    with pytest.raises(TypeError, match="cuda"):
        ones(3).numpy()
    assert (ones(3) * torch.tensor(2.0)).tolist() == [2, 2, 2]


def launches_waits_and_bytes_are_counted():
    x = ones(256, requires_grad=True)
    with counting() as used:
        (x.view(16, 16) @ x.view(16, 16)).sum().backward()
        torch.ones(8).pin_memory().to("cuda", non_blocking=True)
    assert (used.launches["mm"], used.waits.total(), used.uploaded, used.downloaded) == (3, 0, 32, 0)
    with counting() as used:
        x.sum().item(), x.cpu(), torch.ones(2).cuda(), x[x > 0], x[torch.tensor([0])]
    assert (used.waits.total(), used.downloaded) == (5, 1024)
    assert all("test_emulator.py" in place for place in used.waits)
    assert x.grad.tolist() == [32] * 256


def memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    with counting() as used:
        view = ones(MB)[1:]
        assert torch.cuda.memory_allocated() - before == 4 * MB
        view * 2
        with pytest.raises(torch.OutOfMemoryError):
            ones(4 * MB)
        view.untyped_storage().resize_(0)
    assert (used.peak - before, torch.cuda.memory_allocated()) == (8 * MB, before)


def a_stream_must_wait_for_what_it_reads():
    side, pinned = torch.cuda.Stream(), torch.ones(4).pin_memory()
    for make in (lambda: ones(4), lambda: pinned.to("cuda", non_blocking=True)):
        with torch.cuda.stream(side):
            x = make()
            done = side.record_event()
        with pytest.raises(DeviceFault, match="no wait between"):
            x + 1
        done.wait()
        assert (x + 1).tolist() == [2] * 4


def a_stream_must_wait_before_it_overwrites_or_frees():
    side, x = torch.cuda.Stream(), ones(4)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    with pytest.raises(DeviceFault, match="overwrites"):
        x.zero_()
    del x
    with pytest.raises(DeviceFault, match="record_stream"):
        ones(4)
    x = ones(4)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1
    x.record_stream(side)
    del x
    ones(4)


def the_host_must_wait_for_pinned_memory():
    arriving = ones(4).to("cpu", non_blocking=True)
    with pytest.raises(DeviceFault, match="unfinished copy"):
        arriving.sum()
    torch.cuda.synchronize()
    assert arriving.sum() == 4
    arriving.to("cuda", non_blocking=True)
    arriving.zero_()
    with pytest.raises(DeviceFault, match="changed pinned memory"):
        torch.cuda.synchronize()


def a_replay_runs_what_was_captured_on_the_same_addresses():
    x, total, graph, factor = ones(4), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), 2
    with torch.cuda.graph(graph):
        y = (x * factor).cumsum(0)
        total += y
    assert y.isnan().all() and not total.any()
    factor = 5
    x.fill_(3)
    with counting() as used:
        graph.replay(), graph.replay()
    assert (y.tolist(), total.tolist(), used.launches) == ([6, 12, 18, 24], [12, 24, 36, 48], {"graph": 2})
    x = ones(4)
    with pytest.raises(DeviceFault, match="freed after its capture"):
        graph.replay()


def a_capture_takes_no_wait():
    x = ones(4)
    for wait in (x.sum().item, x.cpu, x.nonzero, torch.cuda.synchronize, torch.ones(2).cuda):
        with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            wait()
        assert torch.cuda.current_stream() != torch.cuda.default_stream()
        torch.cuda.set_stream(torch.cuda.default_stream())


def graphs_share_a_pool_while_one_of_them_lives():
    x, pool, sizes = ones(1 << 16), torch.cuda.graph_pool_handle(), []
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for graph in graphs:
        with torch.cuda.graph(graph, pool):
            x.copy_(x * 2)
        sizes.append(torch.cuda.memory_allocated())
    for graph in graphs:
        graph.reset()
    assert sizes == [torch.cuda.memory_allocated() + x.nbytes] * 2
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="are gone"):
        graphs[0].capture_begin(pool)


CHECKS = (
    devices_do_not_mix,
    launches_waits_and_bytes_are_counted,
    memory_is_counted_and_runs_out,
    a_stream_must_wait_for_what_it_reads,
    a_stream_must_wait_before_it_overwrites_or_frees,
    the_host_must_wait_for_pinned_memory,
    a_replay_runs_what_was_captured_on_the_same_addresses,
    a_capture_takes_no_wait,
    graphs_share_a_pool_while_one_of_them_lives,
)


def each_check():
    for check in CHECKS:
        check()


def test_each_kind_of_fault_is_caught():
    run_on("T4", each_check, memory=16 * MB)


def kernels_that_run():
    bounds = torch.tensor([0, 5], dtype=torch.int32).cuda()
    lengths = bounds, bounds, 5, 5

    def flash(width, dtype):
        q = ones(5, 2, width, dtype=dtype)
        out, lse, *state, _ = aten._flash_attention_forward(q, q, q, *lengths, 0.0, True, False)
        aten._flash_attention_backward(q, q, q, q, out, lse, *lengths, 0.0, True, *state)

    def efficient(dtype):
        q = ones(1, 5, 2, 512, dtype=dtype)
        aten._efficient_attention_forward(q, q, q, None, *lengths, 0.0, 1, True)

    def grouped():
        x, weights = ones(5, 8, dtype=torch.bfloat16), ones(1, 8, 8, dtype=torch.bfloat16)
        with counting() as used:
            F.grouped_mm(x, weights, offs=bounds[1:])
        if used.waits:
            raise RuntimeError

    def fp8():
        x = ones(16, 16).to(torch.float8_e4m3fn)
        torch._scaled_mm(x, x.T, ones(), ones(), out_dtype=torch.bfloat16)

    kernels = {
        **{
            f"flash {width}": lambda width=width: flash(width, torch.float16) for width in (12, 224, 256, 512)
        },
        "flash fp32": lambda: flash(64, torch.float32),
        "efficient fp16": lambda: efficient(torch.float16),
        "efficient bf16": lambda: efficient(torch.bfloat16),
        "grouped": grouped,
        "fp8": fp8,
    }
    found = set()
    for name, kernel in kernels.items():
        try:
            kernel()
        except RuntimeError:
            continue
        found.add(name)
    return found


AMPERE = {"efficient fp16", "efficient bf16", "flash 256"}


@pytest.mark.parametrize(
    ("card", "kernels"),
    [
        ("T4", {"efficient fp16"}),
        ("4090", AMPERE | {"fp8"}),
        ("A100", AMPERE | {"flash 224"}),
        ("H100", AMPERE | {"flash 224", "fp8", "grouped"}),
    ],
)
def test_a_card_has_only_its_own_kernels(card, kernels):
    assert run_on(card, kernels_that_run) == kernels
