import pytest
import torch
import torch.distributed as dist

from hp_losses import _compat
from hp_testkit.ranks import run_ranks


def test_fake_tensors_and_dispatch_modes_are_recognised():
    with torch._subclasses.FakeTensorMode():
        assert _compat.is_in_torch_dispatch_mode() and _compat.is_fake(torch.ones(1))
    assert not _compat.is_in_torch_dispatch_mode() and not _compat.is_fake(torch.ones(1))


def _collectives():
    mine, name = torch.tensor([dist.get_rank() + 1.0]), dist.group.WORLD.group_name
    return _compat.all_reduce(mine, name).tolist(), _compat.all_gather(mine, 2, name).tolist(), mine.item()


def test_collectives_take_a_groups_name_and_leave_their_input():
    assert run_ranks(2, _collectives) == [([3], [1, 2], 1), ([3], [1, 2], 2)]


def test_an_assertion_fails_with_its_message():
    with pytest.raises(RuntimeError, match="mine"):
        _compat.assert_without_waiting(torch.tensor(False), "mine")
