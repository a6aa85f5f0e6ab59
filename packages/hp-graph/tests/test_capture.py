import copy
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from toy import ADAM, Toy, batch, gradients, loss_of, trained_plainly

from hp_graph import CaptureError, GraphCompiler, GraphTrainer, PassConfig

OFF = PassConfig(inductor_mode="off")


def assert_as_eager(compiler, twin, function, **inputs):
    torch.manual_seed(1)
    found = compiler.forward_backward(**copy.deepcopy(inputs))
    torch.manual_seed(1)
    expected = function(twin, **inputs)
    expected = expected if isinstance(expected, tuple) else (expected, {})
    expected[0].backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(compiler.model), gradients(twin))
    torch.testing.assert_close(compiler.model.state_dict(), twin.state_dict())


def test_train_follows_plain_adam_and_logs():
    trainer, logged = GraphTrainer(Toy(), loss_of, OFF, optimizer_config=ADAM | {"grad_clip": 0.1}), []
    losses = trainer.to("cpu").train(map(batch, range(99)), 4, 2, lambda *line: logged.append(line))
    assert logged == [(2, losses[1]), (4, losses[3])] and trainer.compiler.captures == 1
    torch.testing.assert_close(
        trainer.model.state_dict(), trained_plainly([[batch(n)] for n in range(4)], 0.1)
    )


@pytest.mark.parametrize("ac_mode", ["none", "selective", "full"])
def test_dropout_draws_what_eager_mode_draws(ac_mode):
    config = PassConfig(inductor_mode="off", ac_mode=ac_mode)
    compiler, twin = GraphCompiler(Toy(dropout=0.5), loss_of, config, dynamic=True), Toy(dropout=0.5)
    assert not compiler.is_compiled
    for step in range(3):
        assert_as_eager(compiler, twin, loss_of, **batch(step, 2 + step, 9 - step))
    assert compiler.captures == 1 and compiler.is_compiled
    compiler.model.eval()
    assert_as_eager(compiler, twin.eval(), loss_of, **batch(0))
    assert compiler.captures == 2


@pytest.mark.slow
def test_inductor_compiles_equal_layers_once_and_serves_other_sizes():
    said = []
    compiler = GraphCompiler(Toy(8, 0.5), loss_of, dynamic=True, on_progress=said.append)
    twin = Toy(8, 0.5)
    for step in range(3):
        assert_as_eager(compiler, twin, loss_of, **batch(step, 2 + step, 20 - 8 * step))
    assert compiler.captures == 1 and 0 < sum("compiling" in line for line in said) < 8


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 4), nn.BatchNorm1d(4)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        y = self.norm(self.linear(x)).relu_()
        old, self.mean = self.mean, 0.5 * self.mean + y.detach().mean()
        return (y * (1 + old)).square().mean()


@pytest.mark.parametrize(
    "config",
    [OFF, PassConfig(inductor_mode="off", ac_mode="full"), PassConfig()],
    ids=["off", "again", "inductor"],
)
def test_buffers_change_as_in_eager_mode(config):
    def function(model, x):
        return model(x)

    twin = Stateful()
    compiler = GraphCompiler(copy.deepcopy(twin), function, config)
    compiler.compile(x=torch.randn(5, 3))
    for _ in range(3):
        assert_as_eager(compiler, twin, function, x=torch.randn(5, 3))
    assert compiler.model.norm.num_batches_tracked == 3


def test_what_a_graph_is_not_valid_for_is_captured_again(caplog):
    factor = 1.0

    def function(model, batch, power):
        y = model(batch["x"])
        return (y if batch["x"].shape[0] < 8 else -2 * y).pow(power).sum() * factor

    twin = nn.Linear(3, 3)
    compiler = GraphCompiler(copy.deepcopy(twin), function, OFF, dynamic_arg_dims={"batch.x": 0})
    for shape, power, factor, cause in [  # noqa: B007
        ((4, 2, 3), 2, 1.0, None),
        ((7, 2, 3), 2, 1.0, None),
        ((9, 2, 3), 2, 1.0, "a size"),
        ((1, 2, 3), 2, 1.0, "batch.x"),
        ((4, 5, 3), 2, 1.0, "batch.x"),
        ((4, 5, 3), 3, 1.0, "power"),
        ((4, 5, 3), 3, 0.5, "factor"),
        ((5, 2, 3), 2, 1.0, None),
    ]:
        caplog.clear()
        assert_as_eager(compiler, twin, function, batch={"x": torch.randn(shape)}, power=power)
        said = [record.message for record in caplog.records if record.name == "hp_graph"]
        assert said == ([f"capturing the graph again: {cause} has changed"] if cause else [])


def test_values_are_watched_wherever_the_function_keeps_them(caplog):
    def helper():
        return settings["scale"][0]

    def function(model, x):
        calls["count"] += 1
        return model(x).sum() * helper() * args.weight * step

    twin = nn.Linear(3, 3)
    compiler = GraphCompiler(copy.deepcopy(twin), function, OFF)
    settings, args, calls = {"scale": [1.0]}, SimpleNamespace(weight=1.0), {"count": 0}
    for settings["scale"][0], args.weight, step in [(1, 1, 1), (2, 1, 1), (2, 3, 1), (2, 3, 4), (2, 3, 4)]:  # noqa: B007
        assert_as_eager(compiler, twin, function, x=torch.randn(3))
    assert compiler.captures == 4 and "changes calls['count'], which happens at a capture only" in caplog.text


def test_the_callers_autocast_leaves_an_fp32_region_alone():
    def function(model, x):
        with torch.autocast("cpu", enabled=False):
            routed = model[0](x).relu_()
        return model[1](routed).float().square().sum(), {"routed": routed}

    twin, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    compiler = GraphCompiler(copy.deepcopy(twin), function, OFF)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = compiler.forward_backward(x=x), function(twin, x)
    expected[0].backward()
    torch.testing.assert_close((found, gradients(compiler.model)), (expected, gradients(twin)))


def test_two_parameters_with_one_gradient_do_not_share_its_memory():
    def function(model, x):
        return ((model[0] + model[1]) * x).sum()

    twin = nn.ParameterList([torch.randn(3), torch.randn(3)])
    compiler = GraphCompiler(copy.deepcopy(twin), function, OFF)
    for _ in range(2):
        assert_as_eager(compiler, twin, function, x=torch.randn(3))


def branches(model, x):
    if model(x).sum() > 0:
        return model(x).sum()
    return model(x).mean()


def counts(model, x):
    model.calls += 1
    return model(x).sum() / model.calls


OUTSIDE = nn.Linear(3, 3)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (branches, r"test_capture.py, line \d+ \(`if model\(x\).sum\(\) > 0:`\).*a tensor's values"),
        (lambda model, x: model(x[x[:, 0] > 0]).sum(), r"test_capture.py, line \d+ .*a tensor's values"),
        (lambda model, x: model(x).sum() * x.numpy().sum(), r"test_capture.py, line \d+"),
        (counts, "changes calls"),
        (lambda model, x: model(x).sum() * random.random(), "random state"),
        (lambda model, x: OUTSIDE(model(x)).sum(), "no parameter of the model"),
        (lambda model, x: model(x), "no scalar loss"),
    ],
)
def test_what_cannot_be_captured_is_refused_and_leaves_the_model_whole(function, said):
    model = nn.Linear(3, 3)
    model.calls, weight = 0, model.weight
    with pytest.raises(CaptureError, match=said):
        GraphCompiler(model, function, OFF).compile(x=torch.randn(4, 3))
    assert model.weight is weight and model.calls == 0


def test_a_users_pass_runs_and_each_graph_is_written_out(tmp_path):
    def swap(graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
        return graph

    config = PassConfig(inductor_mode="off", extra_passes=[swap], dump_dir=tmp_path)
    model, x = nn.Linear(3, 1), torch.randn(3)
    loss, _ = GraphCompiler(model, lambda model, x: model(x.sin()).sum(), config).forward_backward(x=x)
    torch.testing.assert_close(loss, model(x.cos()).sum())
    first, *_, last = (file.read_text() for file in sorted(tmp_path.glob("graph_1/*.txt")))
    assert "aten.sin" in first and "aten.cos" in last and "no collectives" in last


def test_each_mode_and_plain_argument_gets_its_own_graph_and_gradients_add_up():
    def function(model, ids, scale):
        return loss_of(model, ids)[0] * {"half": 0.5, None: 1}.get(scale, scale)

    compiler, twin = GraphCompiler(Toy(1, dropout=0.5), function, OFF), Toy(1, dropout=0.5)
    calls = [(True, None), (False, None), (False, "half"), (False, 3), (True, None), (False, "half")]
    for step, (training, scale) in enumerate(calls):
        compiler.model.train(training)
        # Nothing clears the twin's gradients either.
        assert_as_eager(compiler, twin.train(training), function, scale=scale, **batch(step))
        assert compiler.captures == len(set(calls[: step + 1]))
