"""`plan`, `auto` and the refusal of a job that does not fit, with the settings that save memory."""

import json
import re
from dataclasses import replace

import pytest
from transformers import LlamaConfig

from hp_testkit.tiny import tiny_tokenizer
from hp_trainer import InputError
from hp_trainer.runtime import mesh
from runs import arguments, command, train

QLORA = ["lora.rank=16", "model.quantization=nf4"]
LEAN = ["optimizer.name=adamw_8bit", "training.master_weights=bf16"]


def job(folder, tokens, layers=32, width=4096):
    """Llama 3.1 8B's shape, without weights."""
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=128256, num_key_value_heads=8, max_position_embeddings=131072, **sizes)
    config.save_pretrained(folder), tiny_tokenizer().save_pretrained(folder)
    (data := folder / "data.jsonl").write_text(
        json.dumps({"prompt_ids": [1], "completion_ids": [5] * (tokens - 1)})
    )
    return ["--model", folder, "--data", data, f"data.max_seq_len={tokens}", "training.global_batch_size=1"]


def plan(capsys, *words):
    assert command("plan", "--json", *words) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tokens", "card", "host"), [(QLORA, 4096, 8, 1), (QLORA, 100_000, 24, 24), (LEAN, 4096, 80, 0)]
)
def test_llama_8b_fits_small_cards(keys, tokens, card, host, tmp_path, capsys):
    answer = plan(capsys, *job(tmp_path, tokens), *keys, "--device-memory", f"{card}GB")
    assert answer["fits"] and answer["candidates"][0]["dry_run"]
    assert 0.5 * card < answer["peak_memory_gb"] <= 0.9 * card
    assert host < answer["host_memory_gb"] < 1.5 * host + 4


def test_offloading_moves_the_inputs_and_the_embedding_from_the_device_to_the_host(tmp_path, capsys):
    words = [*job(tmp_path, 16384, layers=4), *QLORA, "--device-memory", "80GB"]
    full, offload = (plan(capsys, *words, f"model.activation_checkpointing={m}") for m in ("full", "offload"))
    one_input, embedding = 16384 * 4096 * 2 / 2**30, 128256 * 4096 * 2 / 2**30
    # The block that is being recomputed has its input on the device either way.
    assert full["peak_memory_gb"] - offload["peak_memory_gb"] == pytest.approx(
        3 * one_input + embedding, rel=0.1
    )
    assert offload["host_memory_gb"] - full["host_memory_gb"] == pytest.approx(
        4 * one_input + embedding, rel=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("card", "changes"), [(80, [LEAN, QLORA[:1]]), (8, [QLORA])])
def test_plan_gives_the_cheapest_keys_and_they_fit(card, changes, tmp_path, capsys):
    words = [*job(tmp_path, 4096), "--device-memory", f"{card}GB"]
    answer = plan(capsys, *words)
    assert not answer["fits"]
    for advice, keys in zip(answer["advice"], changes, strict=False):
        assert [key for key in advice["overrides"] if key in (*QLORA, *LEAN)] == keys
        assert plan(capsys, *words, *advice["overrides"])["fits"]


@pytest.mark.parametrize(
    ("megabytes", "expected"),
    [(165, ["optimizer.name=adamw_8bit", "lora.rank=16"]), (40, [" ".join(QLORA)])],
)
def test_train_refuses_with_keys_that_then_train(megabytes, expected, config, models, monkeypatch):
    real = mesh.choose_device
    monkeypatch.setattr(mesh, "choose_device", lambda *given: replace(real(*given), memory=megabytes << 20))
    config |= {
        "model.name_or_path": models(hidden_size=512, intermediate_size=3072),
        "training.train_iters": 1,
        "training.global_batch_size": 1,
        "checkpoint.export": False,
    }
    with pytest.raises(InputError, match="does not fit") as refusal:
        train(config)
    advice = re.findall(r"use [^;(]*\((\S+=[^)]*)\)", str(refusal.value))
    assert advice == expected
    assert command("train", *arguments(config), *advice[0].split()) == 0
