"""Each private name of torch that hp-graph uses still does what it is used for."""

import torch
from torch import nn

from hp_graph import _compat

aten = torch.ops.aten


def test_a_modules_tables_are_where_it_looks_its_tensors_up():
    module, tensor = nn.BatchNorm1d(2), torch.ones(2)
    _compat.parameter_table(module)["weight"] = _compat.buffer_table(module)["running_mean"] = tensor
    assert module.weight is tensor and module.running_mean is tensor


def test_operators_describe_themselves():
    assert _compat.is_mutable(aten.add_.Tensor) and not _compat.is_mutable(aten.add.Tensor)
    assert _compat.short_name(aten.add.Tensor) == "add"
    assert _compat.functional_collectives.all_reduce.default.namespace in _compat.COLLECTIVE_NAMESPACES


def test_libraries_are_told_of_a_compiler_only_during_a_capture():
    with _compat.as_compiler():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()


def test_a_trace_is_symbolic_and_takes_constants():
    constant = torch.ones(())
    graph = _compat.trace_symbolically(lambda x: x + constant)(torch.ones(3))
    (node,) = graph.graph.find_nodes(op="placeholder")
    _compat.rename_node(node, "tokens")
    assert node.name == "tokens" and isinstance(node.meta["val"].shape[0], torch.SymInt)
