"""What `plan` says fits runs on an emulated card of that size, and peaks where `plan` said."""

import gc
import io
import json
import random
from contextlib import redirect_stdout
from dataclasses import replace

import pytest
import torch

from card_jobs import APPS, KINDS, Kind, job
from hp_testkit.cuda import counting, needs_emulator, run_on, run_ranks_on
from hp_testkit.cuda.state import state
from runs import arguments, command, write_lines

pytestmark = needs_emulator
MB, TOLERANCE = 1 << 20, 0.15
SIZES = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "max_position_embeddings": 4096}


def sized_job(kind, length, config, models, folder, **sizes):
    del config["training.micro_batch_tokens"]
    app, config = job(kind, config, models, folder)
    family = (KINDS[kind] if isinstance(kind, str) else kind).family
    config["model.name_or_path"] = models(
        family, **SIZES | {"num_hidden_layers": 6, "vocab_size": 1027} | sizes
    )
    rng, method = random.Random(0), config.get("method")

    def text(count):
        return "".join(rng.choices("abcdefgh", k=count))

    answers = {"dpo": ("chosen", "rejected"), "grpo": ("answer",)}.get(method, ("completion",))
    records = [
        {"prompt": text(length // 2 - length // 30 * (at % 3))}
        | {key: text(length // 2 // len(answers)) for key in answers}
        for at in range(10)
    ]
    return app, config | {
        "data.source": write_lines(folder / "long.jsonl", records),
        "data.eval_fraction": 0.2,
        "data.max_seq_len": 4000,
        "training.global_batch_size": 4,
        "training.train_iters": 2,
    }


def planned(app, config, ranks):
    with redirect_stdout(said := io.StringIO()):
        assert command("plan", "--json", "--devices", ranks, *arguments(config), app=APPS[app]) == 0
    return json.loads(said.getvalue())


def smallest_card_for_each_choice(app, config, ranks, memory):
    """Shrink the card until nothing fits."""
    found = {}
    while True:
        state.card = replace(state.card, memory=memory)
        if not (answer := planned(app, config, ranks))["fits"]:
            return found
        choices = (one for one in answer["overrides"] if "micro_batch_tokens" not in one)
        found[" ".join(one.partition(".")[2] for one in choices)] = memory, answer
        memory = int(0.8 * memory)


def peak_of(app, *words):
    gc.collect()
    with counting() as used:
        assert command(*words, app=APPS[app]) == 0
    return used.peak


def use_the_run(app, run):
    peak_of(app, "eval", run, "generation.max_new_tokens=3")
    peak_of(app, "chat", run, "--prompt", "Hello", "--max-new-tokens=3")
    peak_of(app, "export", run, "--to", run.with_name(f"{run.name}_export"))


def check_each_choice(card, ranks, app, config, largest):
    found = run_on(card, smallest_card_for_each_choice, app, config, ranks, largest * MB)
    for memory, answer in found.values():
        run = config["output_dir"].with_name(f"run_{memory}")
        words = "train", *arguments(config | {"output_dir": run}), *answer["overrides"]
        peak = max(run_ranks_on(card, ranks, peak_of, app, *words, memory=memory))
        print(f"{memory / MB:.1f} MB", answer["overrides"], answer["peak_memory_gb"] * 1024, peak / MB)
        assert answer["peak_memory_gb"] * 2**30 == pytest.approx(peak, rel=TOLERANCE), answer["candidates"][0]
        run_on(card, use_the_run, app, run, memory=memory)
    return " ".join(found)


RECOMPUTED = [f"activation_checkpointing={mode}" for mode in ("none", "full", "offload")]


@pytest.mark.cards
@pytest.mark.parametrize("card", ["T4", "H100"])
@pytest.mark.parametrize(
    ("kind", "ranks", "length", "largest", "choices"),
    [
        ("sft", 1, 600, 170, [*RECOMPUTED[:2], "activation_checkpointing=selective"]),
        ("qlora", 1, 600, 130, RECOMPUTED),
        ("dpo-lora", 1, 600, 130, RECOMPUTED[:2]),
        ("grpo-kl", 1, 300, 110, RECOMPUTED[1:2]),
        ("distill", 1, 600, 60, RECOMPUTED[1:2]),
        (Kind({"training.micro_batch_tokens": 640}), 2, 600, 70, ["reduce_once=true"]),
        ("moe", 1, 600, 60, RECOMPUTED[1:2]),
        (
            "sft",
            2,
            600,
            140,
            ["=offload", "reduce_once=false", "forward=true", "forward=false"],
        ),
    ],
)
def test_each_choice_runs_in_the_planned_memory(
    card, kind, ranks, length, largest, choices, config, models, tmp_path
):
    made = check_each_choice(card, ranks, *sized_job(kind, length, config, models, tmp_path), largest)
    assert [choice for choice in choices if choice not in made] == []


@pytest.mark.cards
@pytest.mark.parametrize("card", ["T4", "H100"])
def test_a_long_record_runs_in_slices(card, config, models, tmp_path):
    app, config = sized_job(
        "qlora", 3900, config, models, tmp_path, num_hidden_layers=2, intermediate_size=2048
    )
    config |= {"training.global_batch_size": 1}
    assert "mlp_chunk_tokens" in check_each_choice(card, 1, app, config, 110)


def train_and_use(app, config):
    assert planned(app, config, 1)["fits"]
    with counting() as used:
        peak_of(app, "train", *arguments(config))
        use_the_run(app, config["output_dir"])
        for checkpoint in (config["output_dir"] / "checkpoints").iterdir():
            checkpoint.rename(checkpoint.with_name("gone"))
        peak_of(app, "chat", config["output_dir"], "--prompt", "Hello", "--max-new-tokens=3")
    decoded = command("chat", config["output_dir"], "--prompt", "Hello", "model.quantization=none")
    return decoded, used.matmuls.keys() - {torch.float32}


@pytest.mark.cards
def test_a_qlora_run_answers_on_the_t4_that_could_not_hold_its_export(config, models, tmp_path, capsys):
    app, config = sized_job(
        "qlora", 40, config, models, tmp_path, hidden_size=256, intermediate_size=768, vocab_size=259
    )
    config |= {"lora.rank": 1, "training.global_batch_size": 2}
    export = (config["model.name_or_path"] / "model.safetensors").stat().st_size // 2
    assert run_on("T4", train_and_use, app, config, memory=export) == (2, {torch.float16})
    assert "does not have" in capsys.readouterr().err
