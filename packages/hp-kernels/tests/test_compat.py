"""The flash operators are called by test_attention.py and test_launches.py, and held to their order here."""

import pytest
import torch

from hp_kernels import _compat

TENSORS, LENGTHS = "query key value", "cum_seq_q cum_seq_k max_q max_k"


@pytest.mark.parametrize(
    ("operator", "first_arguments"),
    [
        (_compat.cpu_flash_forward, f"{TENSORS} dropout_p is_causal"),
        (_compat.cpu_flash_backward, f"grad_out {TENSORS} out logsumexp dropout_p is_causal"),
        (_compat.cuda_flash_forward, f"{TENSORS} {LENGTHS} dropout_p is_causal return_debug_mask"),
        (
            _compat.cuda_flash_backward,
            f"grad_out {TENSORS} out logsumexp {LENGTHS} dropout_p is_causal rng_state unused",
        ),
    ],
)
def test_the_flash_operators_take_their_arguments_in_this_order(operator, first_arguments):
    names = [argument.name for argument in operator.default._schema.arguments]
    assert " ".join(names).startswith(first_arguments)
    assert "scale" in names


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build has the allocator")
def test_the_allocator_refuses_to_end_a_capture_that_never_began():
    with pytest.raises(RuntimeError):
        _compat.stop_allocating_to_pool(torch.device("cuda", 0), (0, 1 << 40))


def test_dispatch_modes_are_seen_and_can_be_left():
    with torch._subclasses.FakeTensorMode():
        assert _compat.is_in_torch_dispatch_mode()
        with _compat.disable_dispatch_modes():
            assert type(torch.ones(1)) is torch.Tensor
    assert not _compat.is_in_torch_dispatch_mode()


def test_a_dispatch_mode_can_be_pushed_and_popped():
    class Doubling(_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args, **kwargs or {})

    _compat.push_dispatch_mode(Doubling())
    inside = torch.ones(())
    _compat.pop_dispatch_mode()
    assert (inside, torch.ones(())) == (2, 1)


def test_a_new_shape_is_no_view_and_amx_can_be_asked_for():
    assert _compat.unsafe_view(torch.ones(6), (2, 3))._base is None
    assert isinstance(_compat.cpu_has_amx(), bool)


def test_the_efficient_operators_take_bounds_and_a_scale():
    for operator in (_compat.cuda_efficient_forward, _compat.cuda_efficient_backward):
        names = {argument.name for argument in operator.default._schema.arguments}
        assert {"cu_seqlens_q", "cu_seqlens_k", "custom_mask_type", "scale"} <= names


def test_a_change_in_place_is_counted():
    x = torch.ones(2)
    assert _compat.version_counter(x) != _compat.version_counter(x.add_(1))


def test_rows_can_be_marked_as_dynamic():
    sizes, x = [], torch.ones(5, 3)
    _compat.mark_rows_dynamic(x)
    torch.compile(
        lambda x: x + 1, backend=lambda graph, inputs: sizes.extend(inputs) or graph, dynamic=False
    )(x)
    assert any(isinstance(size, torch.SymInt) for size in sizes)


def test_the_compilers_switch_is_seen():
    assert not _compat.compiler_is_disabled()
    with torch._dynamo.config.patch(disable=True):
        assert _compat.compiler_is_disabled()
