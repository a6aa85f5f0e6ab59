import warnings

import pytest
import torch
import torch.distributed as dist

from hp_kernels import SelfCheck, require_close
from hp_mesh import Layout, MeshContext
from hp_testkit.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error")


def allocate_too_much():
    torch.empty(1 << 60, dtype=torch.uint8)


def fail_as_cuda_does():
    raise torch.OutOfMemoryError("Tried to allocate 2 GiB")


def fail_inside_a_compiler():
    raise RuntimeError("the backend failed") from MemoryError()


@pytest.mark.parametrize("exhaust", [allocate_too_much, fail_as_cuda_does, fail_inside_a_compiler])
def test_running_out_of_memory_is_raised_and_not_remembered(exhaust):
    trials = iter([exhaust, exhaust, lambda: None])
    check = SelfCheck("it is off", lambda: next(trials)())
    for ask in (check.passes, check.decide):
        with pytest.raises(RuntimeError):
            ask()
    assert check.passes()


@pytest.mark.parametrize("found", [torch.full((2, 2), 1.01), torch.full((2, 2), torch.nan), torch.ones(2)])
def test_a_wrong_case_is_tried_and_warned_of_once(found):
    tried, expected = [], torch.ones(2, 2)

    def trial(name):
        tried.append(name)
        require_close("the sum", [found if name == "odd" else expected], [expected], 1e-3)

    check = SelfCheck("{0} sums are off", trial)
    with pytest.warns(UserWarning, match="^odd sums are off: the sum gives other results"):
        assert not check.passes("odd")
    assert [check.passes("odd"), check.passes("even"), check.passes("even")] == [False, True, True]
    assert tried == ["odd", "even"]


def test_a_trial_has_real_values_while_tensors_are_fake():
    with torch._subclasses.FakeTensorMode():
        assert SelfCheck("it is off", lambda: torch.ones(2).sum().item()).passes()


def _decide_with_a_fault_on_the_last_rank():
    mesh = MeshContext(Layout.fit(4, tp=2, cp=2), torch.device("cpu"))

    def failing(error):
        def trial(size):
            if dist.get_rank() == 3 and size == 8 and error:
                raise error.pop()

        return SelfCheck("it is off", trial)

    for ranks in (mesh, (mesh.tp, mesh.cp)):
        check = failing([OSError("no driver")])
        assert check.passes(16)
        with warnings.catch_warnings(record=True, action="always") as caught:
            # Neither other cases nor a later decision of one rank alone turn it on again.
            verdicts = check.decide(8, ranks=ranks), check.passes(16), check.passes(32), check.decide(8)
        assert not any(verdicts)
        assert [str(one.message) for one in caught] == ["it is off: on rank 3, OSError: no driver"]

    check = failing([torch.OutOfMemoryError("full")])
    with pytest.raises(torch.OutOfMemoryError, match="full"):
        check.decide(8, ranks=mesh)
    assert check.decide(8, ranks=mesh)


def test_all_ranks_share_one_ranks_failure():
    run_ranks(4, _decide_with_a_fault_on_the_last_rank)
