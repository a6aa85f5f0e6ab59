import re

import pytest
import torch

import hp_graph_train
from hp_mesh import Layout, MeshContext
from hp_parallel import distribute, muon
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError
from hp_trainer.checkpoint.state import RunRecord
from hp_trainer.config.reading import validate
from hp_trainer.folder.identity import refuse_changes
from runs import nested, sizes, steps_of, train

MUON = {"optimizer.name": "muon", "optimizer.lr": 0.004, "optimizer.weight_decay": 0.1}
MATRICES = r"layers\..*(proj|gate|router)(\.weight)?$"
slow = pytest.mark.slow


def newton_schulz(matrix):
    """By its effect on the singular values, in fp64."""
    u, s, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s[..., None, :] @ v).float()


class PlainMuon(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {})
        self.lr, self.decay = lr, weight_decay

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p]["m"] = 0.95 * self.state[p].get("m", 0) + p.grad
            update = newton_schulz(p.grad + 0.95 * momentum) * 0.2 * max(p.shape[-2:]) ** 0.5
            p -= self.lr * (update + self.decay * p)


def plainly(config, chats, matrices=MATRICES):
    """What the plain loop ends with, and what it starts from."""
    model = oracle.load(config["model.name_or_path"])
    start, settings = oracle.weights_of(model), {"lr": MUON["optimizer.lr"], "weight_decay": 0.1}
    chosen = [p for name, p in model.named_parameters() if re.search(matrices, name)]
    rest = [p for name, p in model.named_parameters() if not re.search(matrices, name)]
    optimizers = (
        PlainMuon(chosen, **settings),
        torch.optim.AdamW(rest, eps=config["optimizer.eps"], **settings),
    )
    losses, norms = [], []
    for documents in steps_of(chats):
        model.zero_grad()
        loss = oracle.mean_loss(model, documents)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for optimizer in optimizers:
            optimizer.step()
    return oracle.Trained(losses, norms, oracle.weights_of(model)), start


def assert_matches_plain_muon(config, chats, matrices=MATRICES):
    oracle.assert_same_training(oracle.read_run(config["output_dir"]), *plainly(config, chats, matrices))


def train_in_many_rounds(config):
    muon._ELEMENTS_A_ROUND = 2000
    train(config)


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("gpt_oss", 1, {}),  # its experts' biases have two dimensions
        ("mixtral", 2, sizes(ep=2)),
        pytest.param("mixtral", 4, sizes(ep=2), marks=slow),
        pytest.param("llama", 3, {}, marks=slow),
        pytest.param("llama", 2, {"fsdp_config.dp_shard_size": 1}, marks=slow),
        pytest.param("llama", 4, {"fsdp_config.dp_shard_size": 2}, marks=slow),
        pytest.param("llama", 2, {"fsdp_config.cpu_offload": True}, marks=slow),
        pytest.param("mixtral", 6, sizes(ep=2), marks=slow),  # FSDP cuts inside the experts
        pytest.param("mixtral", 4, sizes(tp=2, pp=2, ep=2), marks=slow),
    ],
    ids=str,
)
def test_muon_is_the_same_on_every_layout(family, ranks, keys, models, config, chats):
    config |= MUON | keys | {"model.name_or_path": models(family)}
    run_ranks(ranks, train_in_many_rounds, config)
    assert_matches_plain_muon(config, chats)


def test_the_momentum_moves_between_layouts_with_fused_projections(models, config, chats):
    config |= MUON | {"model.name_or_path": models("phi3", tie_word_embeddings=True)}
    train(config | sizes(tp=2) | {"training.stop_at_step": 1}, 4)
    train(config | sizes(pp=2) | {"training.stop_at_step": 2}, 2)
    train(config)
    assert_matches_plain_muon(config, chats)


@slow
def test_muon_in_graph_mode(config, chats):
    config |= MUON | {"graph.inductor_mode": "off"}
    train(config, 2, hp_graph_train.APP)
    assert_matches_plain_muon(config, chats)


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer.name": "adamw", "optimizer.groups": [{"match": "mlp|norm", "name": "muon"}]},
        pytest.param({"optimizer.groups": [{"match": "attn", "name": "adamw"}]}, marks=slow),
    ],
    ids=str,
)
def test_a_group_has_its_own_algorithm(keys, config, chats):
    train(config | MUON | keys)
    assert_matches_plain_muon(config, chats, "mlp")


@pytest.mark.parametrize("shape", [(48, 16), (16, 48)])
def test_in_bf16_it_is_torchs_muon(shape):
    mesh, model = MeshContext(Layout.fit(1), torch.device("cpu")), torch.nn.Linear(*shape, bias=False)
    start = model.weight.detach().clone()
    theirs, weights = torch.nn.Parameter(start.clone()), distribute(model, [], mesh)
    ours = muon.Muon(weights, ["weight"], mesh, torch.bfloat16)
    torchs = torch.optim.Muon([theirs], lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        theirs.grad = torch.randn_like(start)
        weights.trainable["weight"].grad.copy_(2 * theirs.grad)
        ours.step({"weight": (0.01, 0.5)}, 2.0)
        torchs.step()
    assert (weights.trainable["weight"] - theirs).norm() <= 1e-3 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer.groups": [{"match": "embed|norm", "name": "muon"}]}, "matches no hidden matrix"),
        ({"optimizer.name": "muon", "model.freeze": ["proj"]}, "no hidden matrix is left"),
    ],
)
def test_muon_without_a_matrix_is_refused(keys, message, config):
    with pytest.raises(InputError, match=message):
        train(config | keys)


def test_a_run_whose_groups_had_no_name_resumes_under_adamw_alone(config):
    group = {"match": "norm", "lr": 0.1, "weight_decay": None}
    older = RunRecord({"optimizer.groups": [group]}, "2025-01-01", "model", None, {}, {})
    now = validate(nested(config)), config["output_dir"]
    refuse_changes(older, {"optimizer.groups": [group | {"name": None}]}, *now)
    with pytest.raises(InputError, match=r"optimizer\.groups: was"):
        refuse_changes(older, {"optimizer.groups": [group | {"name": "muon"}]}, *now)
