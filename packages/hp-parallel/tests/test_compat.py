"""Each private name of torch that hp-parallel uses still does what it is used for."""

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import SAC_IGNORED_OPS
from torch.utils.flop_counter import FlopCounterMode

from hp_parallel import _compat
from hp_parallel.activation_checkpoint import checkpoint_block
from hp_testkit.ranks import run_ranks


def test_the_private_operators_and_methods_exist():
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor"):
        assert hasattr(_compat.functional_collectives, name)
    assert callable(FSDPState._root_post_backward_final_callback)
    assert _compat.tree_map_only(int, str, {"a": [1, None]}) == {"a": ["1", None]}


def test_dispatch_modes_can_be_left():
    with FlopCounterMode(display=False) as counter, _compat.without_dispatch_modes():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0


def test_selective_checkpointing_allows_other_profiler_marks_and_restores_torchs_set():
    seen = []

    class MarksItsRecomputation(nn.Linear):
        def forward(self, x):
            seen.append(_compat.in_backward())
            if seen[-1]:
                with torch.profiler.record_function("only in the recomputation"):
                    pass
            return super().forward(x).sin()

    checkpoint_block(block := MarksItsRecomputation(2, 2), selective=True)
    block(torch.ones(1, 2)).sum().backward()
    assert seen == [False, True] and not any(op.namespace == "profiler" for op in SAC_IGNORED_OPS)


def test_lists_of_tensors_are_copied_and_added_and_inductor_has_its_options():
    _compat.foreach_copy_(totals := [torch.empty(2)], [torch.ones(2, dtype=torch.bfloat16)])
    _compat.foreach_add_(totals, [torch.ones(2)])
    assert totals[0].tolist() == [2, 2] and _compat.inductor_options()["fallback_random"]
    assert _compat.inductor_options(rounds_as_eager=True)["emulate_precision_casts"]


def test_a_dry_run_is_told_from_a_real_one_and_from_a_trace():
    seen = []
    make_fx(lambda x: seen.append(_compat.is_dry_run(x)) or x + 1, tracing_mode="fake")(torch.ones(1))
    fake = FakeTensorMode().from_tensor(torch.ones(1))
    assert [_compat.is_dry_run(fake), _compat.is_dry_run(torch.ones(1)), *seen] == [True, False, False]


def gradient_from_a_given_sum():
    def give_a_sum(unit, _):
        ((parameter, holder),) = _compat.gathered_parameters(unit)
        assert parameter is unit.weight
        holder.unsharded_accumulated_grad = torch.full((2, 2), 10.0)
        parameter.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))

    layer = fully_shard(nn.Linear(2, 2, bias=False), mesh=init_device_mesh("cpu", (2,)))
    layer.register_forward_pre_hook(give_a_sum)
    layer(torch.ones(1, 2)).sum().backward()
    return layer.weight.grad.to_local().tolist()


def test_fsdp_reduces_the_sum_that_a_gathered_parameter_s_holder_has():
    assert run_ranks(2, gradient_from_a_given_sum) == [[[10, 10]]] * 2
