"""The private names of torch that hp-profiler uses still take what it passes."""

from pathlib import Path
from unittest.mock import create_autospec

import torch

from hp_profiler import _compat


def test_the_allocators_history_takes_our_arguments():
    memory = torch.cuda.memory
    allocator = create_autospec(memory)
    # `_record_memory_history` takes any keywords, and passes them on to this.
    allocator._record_memory_history.side_effect = create_autospec(memory._record_memory_history_impl)
    _compat.start_memory_history(allocator, "python")
    _compat.dump_memory_snapshot(allocator, Path("snapshot.pickle"))
    _compat.stop_memory_history(allocator)
    assert [call[0] for call in allocator.method_calls] == [
        "_record_memory_history",
        "_dump_snapshot",
        "_record_memory_history",
    ]


def test_a_view_leads_to_its_base():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    assert _compat.view_base(weight.T) is _compat.view_base(weight) is weight
