"""Every method on an emulated card, against the same job on a CPU."""

from pathlib import Path

import pytest

from card_jobs import KINDS, Kind, assert_close_runs, job, lacks_only_extras, on_cpu, train_job
from hp_testkit.cuda import needs_emulator, run_ranks_on
from hp_testkit.tiny import HYBRIDS
from hp_trainer.config.reading import read_file

pytestmark = [needs_emulator, pytest.mark.cards]
RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))
RECIPE_KINDS = ("moe", "grpo", "vlm", "dpo", "hybrid")


def check(card, app, config, expected, ranks=1, **options):
    """Return the slower paths that were taken."""
    run = config["output_dir"].with_name(f"{card}_{config.get('training.precision')}")
    said, *_ = run_ranks_on(
        card, ranks, train_job, app, config | {"output_dir": run}, expected.answers, **options
    )
    precision = config.get("training.precision") or ("fp16" if card == "T4" else "bf16")
    assert_close_runs(run, expected, precision)
    return said


@pytest.mark.parametrize("kind", KINDS)
def test_a_method_equals_the_cpu(kind, config, models, tmp_path):
    app, config = job(kind, config, models, tmp_path)
    expected = on_cpu(app, config)
    assert check("T4", app, config | {"training.precision": "fp32"}, expected) == []
    assert check("T4", app, config, expected) == []
    said = check("H100", app, config, expected)
    assert lacks_only_extras(said) if kind == "hybrid" else said == []


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_equals_the_cpu(family, config, models, tmp_path):
    app, config = job(Kind({}, family), config, models, tmp_path)
    assert check("A100", app, config | {"training.precision": "fp32"}, on_cpu(app, config)) == []


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, {}) for kind in ("sft", "qlora", "dpo-lora", "grpo-kl", "vlm", "graph")),
        ("lora", {"accelerator.tp_size": 2}),
        ("dpo", {"accelerator.cp_size": 2}),
        ("windows", {"accelerator.cp_size": 2}),
        ("sft", {"accelerator.pp_size": 2}),
        ("sft", {"fsdp_config.cpu_offload": True}),
        ("moe", {"accelerator.ep_size": 2}),
    ],
)
def test_two_cards_equal_one_cpu(kind, layout, config, models, tmp_path):
    app, config = job(kind, config, models, tmp_path)
    expected = on_cpu(app, config)
    assert check("H100", app, config | layout | {"training.precision": "fp32"}, expected, 2) == []
    assert check("T4", app, config | layout, expected, 2) == []


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.stem)
def test_a_recipes_settings_equal_the_cpu(recipe, config, models, tmp_path):
    """The model, the data and the rate are the test's, and any number of ranks becomes two."""
    kind = next((kind for kind in RECIPE_KINDS if f"-{kind}-" in recipe.stem), "sft")
    keys = {
        f"{section}.{key}": value
        for section, own in read_file(recipe).items()
        if isinstance(own, dict)
        for key, value in own.items()
    }
    layout = {key: 2 for key in keys if key.endswith(("dp_shard_size", "ep_size"))}
    app, config = job(kind, config, models, tmp_path)
    ours = ("name_or_path", "source", "lr", "global_batch_size", "max_new_tokens", "rewards", "max_seq_len")
    config |= {
        key: value for key, value in keys.items() if key not in layout and key.partition(".")[2] not in ours
    }
    expected = on_cpu(app, config)
    for card in ("T4", "H100"):
        assert lacks_only_extras(check(card, app, config | layout, expected, 2 if layout else 1))
