"""Computing a common prefix once gives the result of computing it for each sample."""

import io
import json
import random
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hp_graph_train
import hp_text_sft
import hp_vlm_sft
from hp_data import Packing, Sample, pack
from hp_mesh import traits
from hp_models import ExecutionPath, LossNormalizer, ModelWithLoss
from hp_models.features.vision import Vision
from hp_testkit import oracle, vision
from hp_testkit.ranks import run_ranks
from hp_testkit.tiny import tiny_model
from hp_trainer import InputError
from runs import arguments, assert_lora_matches_plain_peft, assert_matches_plain_loop, command, sizes, train

_CHUNKED = {
    "attention_chunk_size": 5,
    "intermediate_size_mlp": 16,
    "head_dim": 8,
    "moe_layers": [],
    "attn_temperature_tuning": False,
}
KINDS = {"llama": {}, "gemma2": {}, "gpt2": {}, "gpt_oss": {}, "llama4_text": _CHUNKED}
# Few words of several tokens make long common runs, which pass the windows.
words = st.sampled_from([[7], [8], [9, 10, 11], [12, 13, 14, 15, 16, 17, 18]])
trees = st.lists(
    st.lists(words, min_size=2, max_size=5).map(lambda w: [t for word in w for t in word]),
    min_size=1,
    max_size=6,
)


@cache
def both_ways(family):
    plain, ours = tiny_model(family, **KINDS[family]), tiny_model(family, **KINDS[family])
    ours.set_attn_implementation(ExecutionPath().attention)
    return plain, ModelWithLoss(ours, ExecutionPath())


@pytest.mark.parametrize("family", KINDS)
@settings(max_examples=15)
@given(trees, st.sampled_from([None, 20]))
@example([[7, 8, 9]] * 3, None).via("twins")
@example([[7, 8, 9, 10], [7, 8], [7, 8, 9]], None).via("one a prefix of another")
@example([[7] * 9 + [8] * n + [9 + n] * 3 for n in range(5)], None).via("nested branches")
@example([[7, 8], [8, 7], [9, 9, 9]], None).via("nothing shared")
def test_a_tree_gives_the_unshared_loss_and_gradients(family, rows, max_tokens):
    plain, stage = both_ways(family)
    rng = np.random.default_rng(len(rows))
    weights = [np.array([0, *rng.choice([0, 0.5, 1], len(ids) - 2), 1], np.float32) for ids in rows]
    samples = [Sample(np.array(ids, np.int32), own) for ids, own in zip(rows, weights, strict=True)]
    documents = [
        oracle.Document(torch.tensor(ids), torch.tensor(own)) for ids, own in zip(rows, weights, strict=True)
    ]
    expected, found, totals = (
        oracle.mean_loss(plain, documents),
        0,
        LossNormalizer(float(sum(map(sum, weights)))),
    )
    for b in pack(samples, Packing(min_shared=1, max_tokens=max_tokens)):
        tensors = (b.input_ids, b.positions, b.bounds, b.loss_positions, b.targets, b.weights)
        found = found + stage(stage.prepare(*tensors, shared=b.shared, totals=totals)).total
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    ours, theirs = (
        torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        for loss, model in ((found, stage), (expected, plain))
    )
    floor = 1e-4 * torch.stack([gradient.norm() for gradient in theirs]).norm()
    assert max((a - b).norm() / (b.norm() + floor) for a, b in zip(ours, theirs, strict=True)) < 1e-3


@pytest.fixture
def chats():
    """Two system prompts, a twin, a chat that goes on from another, and two answers to one question."""
    chats, rng = oracle.make_chats(11), random.Random(0)
    prompts = [{"role": "system", "content": "".join(rng.choices("xyz", k=n))} for n in (40, 25)]
    chats = [[prompts[number % 3 == 2], *chat] for number, chat in enumerate(chats)]
    chats[1], chats[3] = chats[0], chats[0] + chats[3][1:]
    chats[6] = [*chats[5][:-1], {"role": "assistant", "content": "other", "weight": 0.25}]
    return chats


@pytest.fixture
def config(config):
    return config | {"training.micro_batch_tokens": 320}


def shares(config):
    """In each step that has several records."""
    return [
        line["data/step_computed_tokens"] / line["data/step_tokens"]
        for line in oracle.read_metrics(config["output_dir"])[:2]
    ]


def verified(config, app):
    with redirect_stdout(io.StringIO()) as out:
        return command("verify", *arguments(config), app=app), out.getvalue()


SP, BALANCED = {"accelerator.sequence_parallel": True}, {"loss.moe_balance_weight": 0.1}
LAYOUTS = {
    "fsdp": ("llama", 2, {"model.activation_checkpointing": "selective"}),
    "tp": ("qwen3", 2, sizes(tp=2) | SP | {"lora.rank": 2}),
    "cp": ("gemma2", 3, sizes(cp=3)),
    "pp": ("llama", 2, sizes(pp=2)),
    "ep": ("mixtral", 2, sizes(ep=2, cp=2) | BALANCED),
    "graph": ("mixtral", 2, {"graph.inductor_mode": "off"} | BALANCED),
}


@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=pytest.mark.slow) if n in ("graph", "ep", "tp") else n for n in LAYOUTS]
)
def test_verify_passes_with_sharing(layout, models, config):
    family, ranks, keys = LAYOUTS[layout]
    config |= keys | {"model.name_or_path": models(family), "data.share_prefixes": True}
    status, said = run_ranks(
        ranks, verified, config, (hp_graph_train if layout == "graph" else hp_text_sft).APP
    )[0]
    assert status == 0, said
    assert "tokens are shared" in said


@pytest.mark.parametrize(("ranks", "keys"), [(1, {}), (4, sizes(tp=2))])
def test_training_shares_by_default_and_matches_the_plain_loop(ranks, keys, config, chats):
    train(config | keys, ranks)
    assert_matches_plain_loop(config, chats)
    assert max(shares(config)) < 0.9


@pytest.mark.slow
def test_graph_mode_and_lora_share_too(config, chats):
    config |= {"graph.inductor_mode": "off", "lora.rank": 2}
    train(config, app=hp_graph_train.APP)
    assert_lora_matches_plain_peft(config, chats, hp_graph_train.APP)
    assert max(shares(config)) < 0.9


def test_auto_makes_room_for_a_prefix_longer_than_its_micro_batch(config, monkeypatch):
    monkeypatch.setitem(traits._TRAITS, "cpu", replace(traits.traits_of("cpu"), most_tokens=256))
    oracle.write_chats(
        config["data.source"], [[{"role": "system", "content": "x" * 300}, *c] for c in oracle.make_chats(5)]
    )
    train(config | {"training.micro_batch_tokens": "auto"})
    assert shares(config)[0] < 0.4


def test_data_and_the_metrics_count_what_is_computed(config, chats, capsys):
    config |= {"data.share_prefixes": True, "training.micro_batch_tokens": 4096, "training.train_iters": 1}
    documents = [tuple(document.ids.tolist()) for document in oracle.as_documents(chats)]
    distinct = [len({d[: n + 1] for d in documents[at : at + 5] for n in range(len(d))}) for at in (0, 5, 10)]
    assert command("data", "--json", *arguments(config)) == 0
    assert json.loads(capsys.readouterr().out)["sharing"] == {
        "steps": 3,
        "tokens": sum(map(len, documents)),
        "computed": sum(distinct),
    }
    flops = {}
    for share in (True, False):
        run = config["output_dir"] / str(share)
        train(config | {"data.share_prefixes": share, "output_dir": run})
        (line,) = oracle.read_metrics(run)
        assert line["data/step_tokens"] == sum(map(len, documents[:5]))
        assert line["data/step_computed_tokens"] == (distinct[0] if share else line["data/step_tokens"])
        flops[share] = line["performance/tflops"] * line["performance/step_time"] * 1e12
    # By hand: a row's matmuls, its pairs with the rows before it, and the head on each distinct target.
    contexts = {d[: n + 1] for d in documents[:5] for n in range(len(d))}
    targets = {
        d[: n + 1]
        for d, own in zip(documents, oracle.as_documents(chats[:5]), strict=False)
        for n in own.weights.nonzero()[:, 0].tolist()
    }
    by_hand = 6 * (
        2 * (32 * 96 + 3 * 32 * 48) * len(contexts)
        + 2 * 64 * sum(map(len, contexts))
        + 32 * 259 * len(targets)
    )
    assert flops[True] == pytest.approx(by_hand, rel=1e-4)
    assert flops[True] < 0.8 * flops[False]


@pytest.mark.parametrize(
    ("keys", "why"),
    [({"lora.rank": 2, "lora.dropout": 0.1}, "lora.dropout"), ({"model.mtp_depth": 1}, "mtp_depth")],
)
def test_what_would_not_be_exact_is_not_shared_or_is_refused(keys, why, config, capsys):
    config |= keys | {"training.train_iters": 1}
    with pytest.raises(InputError, match="share_prefixes"):
        train(config | {"data.share_prefixes": True})
    train(config)
    assert shares(config) == [1]
    assert any(
        "computed for each sample" in line and why in line for line in capsys.readouterr().err.splitlines()
    )


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3_vl", 1),
        ("gemma3", 2),
        *(pytest.param(f, 1, marks=pytest.mark.slow) for f in vision.FAMILIES if f != "qwen3_vl"),
    ],
)
def test_one_image_with_several_answers_is_encoded_once(family, ranks, config, tmp_path, monkeypatch):
    pictures, records, chats = [vision.picture(30, 20, seed) for seed in range(2)], [], []
    for number, (first, second) in enumerate([(0, None), (0, 1), (1, None), (0, None), (0, 0)]):
        shown = [index for index in (first, second) if index is not None]
        for index in shown:
            pictures[index].save(tmp_path / f"{number}_{index}.png")
        question, answer = "<image>what is it?" + "<image>" * (len(shown) - 1), "abc" + "d" * number
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        records.append({"messages": turns, "images": [f"{number}_{index}.png" for index in shown]})
        parts = [{"type": "image", "image": pictures[index]} for index in shown]
        parts.insert(1, {"type": "text", "text": "what is it?"})
        chats.append(
            [
                {"role": "user", "content": parts},
                {"role": "assistant", "content": [{"type": "text", "text": answer}]},
            ]
        )
    (tmp_path / "shown.json").write_text(json.dumps(records))
    model = vision.save_tiny_vlm(tmp_path / "model", family)
    config |= {"model.name_or_path": model, "data.source": tmp_path / "shown.json", "model.freeze": []}
    config |= {"data.share_prefixes": True, "training.micro_batch_tokens": 2000} | sizes(cp=ranks)
    encoded, real = [], Vision._features
    monkeypatch.setattr(Vision, "_features", lambda *given: encoded.extend(given[2].tensors) or real(*given))
    train(config, ranks, hp_vlm_sft.APP)
    assert_matches_plain_loop(config, vision.as_documents(model, chats))
    assert ranks > 1 or len(encoded) == 4  # of 7: each picture first, and each after the first picture
