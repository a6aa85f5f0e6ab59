"""The commands on an emulated T4 and H100, and what a step may ask of each card."""

import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from card_jobs import APPS, KINDS, assert_close_runs, job, on_cpu, second_step, train_job
from hp_kernels import FourBit
from hp_mesh import Layout, MeshContext
from hp_sampling import Prompt
from hp_testkit.cuda import CARDS, counting, needs_emulator, run_on, run_ranks_on
from hp_text_sft import APP
from hp_trainer.inference.generator import Generator, open_target
from runs import arguments, command, lines_of

pytestmark = needs_emulator


def stop_resume_and_answer(app, config):
    warnings.filterwarnings("error", ".*which is slower")
    run, encoded, real = config["output_dir"], [], FourBit.encode
    FourBit.encode = lambda self, weight, device=None: encoded.append(device) or real(self, weight, device)
    with counting() as used:
        for stop in (["training.stop_at_step=1"], []):
            assert command("train", *arguments(config), *stop, app=APPS[app]) == 0
        assert command("eval", run, "--data", config["data.source"], "generation.max_new_tokens=4") == 0
        assert command("chat", run, "--prompt", "Hello", "--max-new-tokens=4") == 0
    return used.matmuls.keys() - {torch.float32}, [device.type for device in encoded if device]


@pytest.mark.parametrize(
    ("card", "kind", "precision", "dtype", "quantized"),
    [("T4", "qlora", "fp16", torch.float16, 14), ("H100", "windows", "bf16", torch.bfloat16, 0)],
)
def test_a_card_trains_resumes_samples_and_scores(
    card, kind, precision, dtype, quantized, config, models, tmp_path, monkeypatch
):
    app, config = job(kind, config, models, tmp_path)
    expected, run = on_cpu(app, config), config["output_dir"]
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
    # Each weight is quantized once, for both starts, the export, `eval` and `chat`.
    assert run_on(card, stop_resume_and_answer, app, config) == ({dtype}, ["cuda"] * quantized)
    assert_close_runs(run, expected, precision)

    def answers():
        newest = max(
            (f for f in run.glob("eval/**/*.jsonl") if "base" not in f.name),
            key=lambda f: f.stat().st_mtime_ns,
        )
        return [line["answer"] for line in lines_of(newest)]

    on_card = answers()
    assert command("eval", run, "--data", config["data.source"], "generation.max_new_tokens=4") == 0
    assert sum(map(str.__eq__, on_card, answers())) >= 0.8 * len(on_card) > 0


# Uncompiled: a step's launches on a T4 and on the others, its waits, and its bytes up and down.
BUDGETS = {
    "sft": (790, 730, 1, 9000, 100),
    "windows": (1300, 1230, 1, 11000, 100),
    "lora": (1120, 1050, 1, 9000, 100),
    "qlora": (1090, 1020, 1, 9000, 100),
    "offload": (2350, 2270, 1, 106000, 65100),
    "dpo": (1170, 1100, 1, 16100, 600),
    "dpo-lora": (1800, 1690, 2, 24000, 1100),
    "kto": (1300, 1230, 2, 17000, 500),
    "distill": (1070, 990, 2, 19000, 4000),
    "grpo": (970, 890, 1, 16000, 600),
    "grpo-kl": (2470, 2360, 2, 28000, 1100),
    "grpo-kl-lora": (2700, 2590, 2, 28000, 1100),
    "vlm": (1080, 1000, 1, 42000, 100),
    "hybrid": (1730, 1680, 1, 18000, 100),
    "moe": (1530, 1470, 1, 13000, 100),
    "moe-qlora": (2430, 2370, 1, 13000, 100),
    "graph": (870, 810, 1, 9000, 100),
}
WITH_TORCHS_GROUPED_MATMUL = {"moe": 1050, "moe-qlora": 1320}  # launches
QUICK = {("T4", "sft"), ("H100", "dpo"), ("H100", "grpo-kl")}


@pytest.mark.parametrize(
    ("card", "kind"),
    [
        pytest.param(card, kind, marks=() if (card, kind) in QUICK else pytest.mark.cards)
        for kind in KINDS
        for card in CARDS
    ],
)
def test_a_step_keeps_its_budget(card, kind, config, models, tmp_path):
    """GRPO's answers are given, so this is its update. The first step has the self-checks."""
    app, config = job(kind, config, models, tmp_path)
    config |= {"training.train_iters": 2}
    if kind == "vlm":
        config["training.global_batch_size"] = 3  # The second step then has two images.
    answers = on_cpu(app, config).answers if "grpo" in kind else None
    used = run_on(card, second_step, app, config, answers)
    on_t4, on_others, waits, uploaded, downloaded = BUDGETS[kind]
    if card == "H100":
        on_others = WITH_TORCHS_GROUPED_MATMUL.get(kind, on_others)
    assert used.launches.total() <= (on_t4 if card == "T4" else on_others), used.launches
    assert used.waits.total() <= waits, used.waits
    assert used.uploaded <= uploaded and used.downloaded <= downloaded, (used.uploaded, used.downloaded)


def sums_of_values_that_lie_apart():
    mesh = MeshContext(Layout.fit(2), torch.device("cuda", 0))
    places = ["cpu", "cuda"][:: 1 - 2 * mesh.rank]
    values = {"a": torch.tensor([1.0, 2.0], device=places[0]), "b": torch.tensor(30.0, device=places[1])}
    with counting() as used:
        return {name: value.tolist() for name, value in mesh.sum(values).items()}, used.waits.total()


def test_ranks_sum_alike_wherever_each_has_a_value():
    assert run_ranks_on("A100", 2, sums_of_values_that_lie_apart) == [({"a": [2, 4], "b": 60}, 1)] * 2


def logprobs_of_the_run(run):
    """In fp16, rounding alone would move them by 3e-3."""
    generator = Generator(open_target(str(run), ["training.precision=fp32"], APP.schema, None), APP)
    ((found,),) = generator.sampler.sample([Prompt([5, 9, 20])], 1, 4, 0)
    return found.logprobs


@pytest.mark.cards
def test_a_quantized_run_answers_alike_without_its_checkpoint_and_its_base(config, models, tmp_path, capsys):
    app, config = job("qlora", config, models, tmp_path)
    base, run = shutil.copytree(config["model.name_or_path"], tmp_path / "base"), config["output_dir"]
    train_job(app, config | {"model.name_or_path": base})
    expected = pytest.approx(run_on("T4", logprobs_of_the_run, run), abs=1e-4)
    next(run.glob("checkpoints/*/.metadata")).unlink()
    assert run_on("T4", logprobs_of_the_run, run) == expected
    shutil.rmtree(run / "checkpoints")
    assert run_on("T4", logprobs_of_the_run, run) == expected
    assert "decoded export" not in capsys.readouterr().err
    file = base / "model.safetensors"
    save_file({name: -value for name, value in load_file(file).items()}, file, {"format": "pt"})
    assert run_on("T4", logprobs_of_the_run, run) == expected
    assert "no longer holds the weights" in capsys.readouterr().err
