"""Updates that are smaller than bf16's spacing reach the model that computes, and the export."""

from itertools import pairwise, product

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hp_post_train
from hp_testkit import oracle
from hp_testkit.tiny import save_tiny
from hp_text_sft import APP
from hp_trainer import Trainer
from runs import command, lines_of, nested, sizes, steps_of, train

# Each update is a fortieth of the spacing at a usual weight of these models.
SMALL = {"training.precision": "bf16", "optimizer.lr": 1e-5, "optimizer.eps": 1e-8, "training.epochs": 2}


def saved_in(dtype, folder, family="llama"):
    oracle.load(save_tiny(folder, family)).to(dtype).save_pretrained(folder)
    return folder


def loss_of(model, documents):
    each = (
        F.cross_entropy(model(i[None]).logits[0, :-1], i[1:], reduction="none") @ w[1:]
        for i, w, _ in documents
    )
    return sum(each) / sum(document.weights[1:].sum() for document in documents)


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("dtype", "family", "ranks", "keys"),
    [
        (torch.bfloat16, "llama", 1, {}),
        (torch.bfloat16, "mixtral", 2, sizes(ep=2)),
        (torch.float16, "llama", 1, {"optimizer.lr": 2e-6}),
    ],
)
def test_the_export_keeps_what_the_masters_learned(dtype, family, ranks, keys, config, chats, tmp_path):
    source, run = saved_in(dtype, tmp_path / "source", family), config["output_dir"]
    train(config | SMALL | keys | {"model.name_or_path": source}, ranks)
    assert command("export", run, "--to", tmp_path / "masters", "checkpoint.export_dtype=fp32") == 0
    assert command("export", run, "--to", tmp_path / "again") == 0
    torch.testing.assert_close(weights(tmp_path / "again"), weights(run / "model"), rtol=0, atol=0)
    with torch.no_grad():
        folders, documents = (source, tmp_path / "masters", run / "model"), oracle.as_documents(chats)
        before, masters, exported = (loss_of(oracle.load(folder), documents) for folder in folders)
    assert (before - exported) / (before - masters) == pytest.approx(1, abs=0.15)
    for name, start in weights(source).items():  # AdamW moves a weight by about the rate in each step.
        assert (weights(tmp_path / "masters")[name] - start).abs().max() < 7e-5, name


def test_training_in_bf16_is_nearer_to_fp32_than_autocast_is(config, chats, tmp_path):
    source, batch = saved_in(torch.bfloat16, tmp_path / "source"), steps_of(chats)[0]

    def plain_gain(dtype):
        model, losses = oracle.load(source), []
        optimizer = torch.optim.AdamW(model.parameters(), SMALL["optimizer.lr"], weight_decay=0)
        for _ in range(8):
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                losses.append(loss_of(model, batch))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return (losses[0] - losses[-1]).item()

    config["data.source"] = oracle.write_chats(tmp_path / "five.jsonl", chats[:5])
    train(config | SMALL | {"model.name_or_path": source, "training.epochs": 8, "training.max_grad_norm": 0})
    first, *_, last = (line["training/total_loss"] for line in oracle.read_metrics(config["output_dir"]))
    exact, autocast = plain_gain(torch.float32), plain_gain(torch.bfloat16)
    assert abs(first - last - exact) < abs(autocast - exact) / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_that_did_not_move_leave_as_they_came_in_any_precision(dtype, config, tmp_path):
    source = saved_in(torch.bfloat16, tmp_path / "source")
    oracle.load(source).to(dtype).save_pretrained(source)
    config |= {"model.name_or_path": source, "checkpoint.export_dtype": "fp32"}
    in_bf16, in_fp32 = (Trainer(nested(config | {"training.precision": name})) for name in ("bf16", "fp32"))
    in_bf16.save(tmp_path / "saved")
    in_fp32.load(tmp_path / "saved")
    for number, trainer in enumerate((in_bf16, in_fp32)):
        trainer.export(folder := tmp_path / str(number))
        torch.testing.assert_close(weights(folder), weights(source), rtol=0, atol=0, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_real_models_default_export_keeps_nine_tenths_of_its_gain(method, tmp_path):
    source, run = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "run"
    chats = [row["messages"] for row in lines_of(APP.examples["quickstart"].folder / "train.jsonl")]
    pairs = [{"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in pairwise(chats)]
    rows, app = ([{"messages": c} for c in chats], APP) if method == "sft" else (pairs, hp_post_train.APP)
    keys = {"output_dir": run, "model.name_or_path": source, "data.source": rows[16:]}
    train(keys | {"training.precision": "bf16", "training.train_iters": 20}, app=app)
    assert command("export", run, "--to", tmp_path / "masters", "checkpoint.export_dtype=fp32", app=app) == 0
    tokenizer = AutoTokenizer.from_pretrained(source)

    @torch.no_grad()
    def score(folder):
        model, total = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), 0
        for pair, (side, sign) in product(
            pairs[:15], [("chosen", 1), ("rejected", -1)][: 1 + (method == "dpo")]
        ):
            start = len(
                tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
            )
            ids = torch.tensor(tokenizer.apply_chat_template(pair["prompt"] + pair[side])["input_ids"][:-1])
            total -= sign * F.cross_entropy(
                model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum"
            )
        return float(total)

    before, masters, exported = map(score, (source, tmp_path / "masters", run / "model"))
    print(f"\n{method}: the export keeps {(exported - before) / (masters - before):.1%} of the gain")
    assert exported - before > 0.9 * (masters - before) > 0
