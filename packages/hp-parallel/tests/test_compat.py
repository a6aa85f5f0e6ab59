"""Each private name of torch that hp-parallel uses still does what it is used for."""

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils.checkpoint import SAC_IGNORED_OPS
from torch.utils.flop_counter import FlopCounterMode

from hp_parallel import _compat
from hp_parallel.activation_checkpoint import checkpoint_block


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
