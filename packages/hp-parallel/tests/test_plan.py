import pytest
import torch
from own_model import Model

from hp_mesh import Layout, MeshContext
from hp_parallel import Custom, Plan, PlanError, Split, derive_plan, distribute

TP2 = Layout(tp=2, edp_shard=2)


def plan_for(layout=TP2, **options):
    model = Model()
    return derive_plan(model, list(model.layers), layout, **options)


def test_a_plan_prints_by_pattern():
    lines = [line.split() for line in str(plan_for(overrides={"layers.3.mlp": "replicate"})).splitlines()]
    assert ["layers.*.attention.wq", "colwise", "(4)"] in lines
    assert ["layers.*.mlp.fc2", "rowwise", "(2)"] in lines
    assert ["layers.*.mlp.experts", "experts", "(1)"] in lines


@pytest.mark.parametrize(("head", "layers"), [(0, [2, 2]), (2.5, [3, 1])])
def test_stages_are_balanced_by_cost(head, layers):
    costs = {f"layers.{index}": 1 for index in range(4)} | {"head": head}
    stages = plan_for(Layout(pp=2), first=["embed"], last=["head"], costs=costs).stages
    assert [len(stage) - 1 for stage in stages] == layers


@pytest.mark.parametrize(
    ("layout", "overrides", "said"),
    [
        (TP2, {"norm.weight": "shard(1)"}, r"layers.0.norm.weight \(16,\) has no dimension 1"),
        (
            Layout(tp=3),
            {},
            r"the 4 heads of layers.0.attention.wq.weight \(16, 16\).\nUse tp_size 1 or 2 or 4",
        ),
        (Layout(dp_shard=3, ep=3), {}, "ep_size=3 does not divide the 4 experts"),
        (TP2, {"embed.weight": "shard(0)"}, r"13 elements in dimension 0 of embed.weight \(13, 16\)"),
        (TP2, {"embed": "vocab"}, "are one tensor"),
        (TP2, {"attn.*": "replicate"}, "'attn.\\*' matches no module"),
        (TP2, {"wo": "replicate"}, "no layer beside it is rowwise"),
        (TP2, {"norm": "colwise"}, "is a LayerNorm"),
        (TP2, {"wq": "columns"}, "'columns' is no style"),
        (TP2, {"mlp": Custom(lambda module, mesh, hidden: hidden)}, r"Let it take \(module, mesh, x\)"),
        (TP2, {"mlp": Custom(lambda module, mesh, x: x, {"w": Split(0)})}, "has no parameter w"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_with_name_and_shape(layout, overrides, said):
    with pytest.raises(PlanError, match=said):
        plan_for(layout, overrides=overrides)


def test_a_failed_apply_leaves_the_model_as_it_was():
    model, ids = Model(), torch.arange(6)[None]
    before = model(ids)
    styles = {"layers.0.mlp": Custom(lambda module, mesh, x: 0 * x), "layers.2.mlp": Custom(lambda x: x)}
    with pytest.raises(PlanError, match="layers.2.mlp"):
        distribute(
            model, list(model.layers), MeshContext(Layout(), torch.device("cpu")), plan=Plan(styles=styles)
        )
    assert torch.equal(model(ids), before)
