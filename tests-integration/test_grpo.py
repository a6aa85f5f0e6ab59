"""GRPO against its formulas: a run's rollouts are replayed in plain transformers."""

import asyncio
import copy
import json
import shutil
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

import hp_post_train
from hp_testkit import oracle
from hp_trainer import InputError, StepEnded, TrainingError
from post_training import adapted, command, train, write
from runs import arguments, assert_same_bits, nested, sizes

slow = partial(pytest.param, marks=pytest.mark.slow)
GROUP, MOST = 4, 10


def parity(completion_ids, level, **_):
    """The records of level 0 get equal rewards, and so no advantage."""
    return [float(sum(ids) % 5) * min(own, 1) for ids, own in zip(completion_ids, level, strict=True)]


async def brevity(completion_ids, level, **_):
    await asyncio.sleep(0)
    return [-len(ids) / 4 if own else None for ids, own in zip(completion_ids, level, strict=True)]


@pytest.fixture(scope="module")
def talker(models, tmp_path_factory):
    """A tiny model in which many tokens end an answer, so that answers end at different times."""

    def folder(family="llama"):
        copied = shutil.copytree(models(family), tmp_path_factory.mktemp("talker") / family)
        (copied / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(100, 130)]}))
        return copied

    return folder


@pytest.fixture
def config(config, talker, tmp_path):
    records = [
        {"prompt": "abcdefgh"[at:] * 2, "level": at % 3, "notes": [{"any": "thing"}]} for at in range(7)
    ]
    return config | {
        "model.name_or_path": talker(),
        "data.source": write(tmp_path / "prompts.jsonl", records),
        "grpo.rewards": [f"{__file__}:parity", f"{__file__}:brevity"],
        "grpo.reward_weights": [1, 0.5],
        "grpo.group_size": GROUP,
        "generation.max_new_tokens": MOST,
        "training.global_batch_size": 3,
        "training.epochs": 2,
        "optimizer.lr": 0.01,
    }


def rollouts_of(run):
    return [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]


def logprobs(model, line, temperature):
    logits = model(input_ids=torch.tensor([line["prompt_ids"] + line["completion_ids"]])).logits[0]
    every = (logits[len(line["prompt_ids"]) - 1 : -1].double() / temperature).log_softmax(-1)
    return every[range(len(every)), line["completion_ids"]], -(every.exp() * every).sum(-1)


def loss_of(config, model, lines, old, reference):
    kind, beta = config.get("grpo.loss", "dapo"), config.get("grpo.beta", 0)
    low = config.get("grpo.epsilon", 3e-4 if kind == "gspo" else 0.2)
    high, total = config.get("grpo.epsilon_high", 4e-4 if kind == "gspo" else low), 0
    for at, line in enumerate(lines):
        group = [other["reward"] for other in lines[at - at % GROUP :][:GROUP]]
        advantage = (line["reward"] - fmean(group)) / (1 if kind == "dr_grpo" else stdev(group) + 1e-4)
        assert line["advantage"] == pytest.approx(advantage)
        new, _ = logprobs(model, line, config.get("generation.temperature", 1))
        q, u = ((new - old[at]).mean() if kind == "gspo" else new - old[at]).exp(), reference[at] - new
        tokens = -torch.min(q * advantage, q.clamp(1 - low, 1 + high) * advantage) + beta * q * (
            u.exp() - u - 1
        )
        cut_off = line["completion_ids"][-1] not in (2, *range(100, 130))
        weight = 0 if cut_off and config.get("grpo.mask_truncated") else 1
        total = total + weight * (tokens.mean() if kind == "gspo" else tokens.sum())
    count = sum(len(line["completion_ids"]) for line in lines)
    return total / {"dapo": count, "dr_grpo": len(lines) * MOST, "gspo": len(lines)}[kind]


def assert_replay_gives_the_weights(config):
    run, temperature = config["output_dir"], config.get("generation.temperature", 1)
    if config.get("lora.rank"):
        train(
            config | {"output_dir": run.with_name("start"), "optimizer.lr": 0, "training.stop_at_step": None}
        )
        model, found = adapted(config, run.with_name("start")), adapted(config, run)
    else:
        model, found = oracle.load(config["model.name_or_path"]), oracle.load(run / "model")
    first, trained = copy.deepcopy(model), [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, lr=config["optimizer.lr"], eps=config["optimizer.eps"], weight_decay=0
    )
    steps, losses, norms = [line for line in oracle.read_metrics(run) if line["step"]], [], []
    for logged, (number, lines) in zip(
        steps, groupby(rollouts_of(run), lambda line: line["step"]), strict=True
    ):
        lines, updates = list(lines), []
        with torch.no_grad():
            old, entropies = zip(*(logprobs(model, line, temperature) for line in lines), strict=True)
            reference = [logprobs(first, line, temperature)[0] for line in lines]
        for _ in range(config.get("grpo.updates_per_step", 1)):
            optimizer.zero_grad()
            (loss := loss_of(config, model, lines, old, reference)).backward()
            updates.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1).item()))
            optimizer.step()
        losses.append(fmean(loss for loss, _ in updates))
        norms.append(fmean(norm for _, norm in updates))
        assert logged["step"] == number and logged["training/sampler_logprob_gap"] < 1e-4
        assert logged["training/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), abs=1e-3)
        assert logged["training/reward"] == pytest.approx(fmean(line["reward"] for line in lines))
        assert logged["training/completion_length"] == pytest.approx(fmean(map(len, old)))
    ours = oracle.Trained(
        *([s[f"training/{key}"] for s in steps] for key in ("total_loss", "grad_norm")),
        oracle.weights_of(found),
    )
    oracle.assert_same_training(
        ours, oracle.Trained(losses, norms, oracle.weights_of(model)), oracle.weights_of(first)
    )


TWICE = {"grpo.updates_per_step": 2, "generation.temperature": 0.8}
QUICK = {("dapo", 0, 1, 1), ("dapo", 0.3, 2, 2), ("dr_grpo", 0, 2, 1), ("gspo", 0.3, 2, 1)}


@pytest.mark.parametrize(
    ("loss", "beta", "updates", "ranks"),
    [
        case if (case := (loss, beta, updates, ranks)) in QUICK else slow(*case)
        for loss in ("dapo", "dr_grpo", "gspo")
        for beta in (0, 0.3)
        for updates in (1, 2)
        for ranks in (1, 2)
    ],
)
def test_replaying_the_rollouts_gives_the_runs_weights(loss, beta, updates, ranks, config):
    config |= {"grpo.loss": loss, "grpo.beta": beta} | (TWICE if updates > 1 else {})
    train(config, ranks)
    assert_replay_gives_the_weights(config)
    lines = rollouts_of(config["output_dir"])
    assert [line["record"] for line in lines] == [record for record in range(7) for _ in range(GROUP)] * 2
    assert len({len(line["completion_ids"]) for line in lines}) > 3
    for line in lines:
        assert line["reward"] == line["rewards"]["parity"] + 0.5 * (line["rewards"]["brevity"] or 0)
    # The third step has only a record of level 0.
    assert bool(oracle.read_metrics(config["output_dir"])[2]["training/grad_norm"]) == bool(beta)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 1, {"lora.rank": 4, "grpo.beta": 0.3, "grpo.mask_truncated": True}),
        ("llama", 2, sizes(pp=2) | TWICE | {"grpo.epsilon": 0.05, "grpo.epsilon_high": 0.1}),
        slow("qwen3_5_text", 2, {}),
        slow("lfm2", 1, {"lora.rank": 4}),
        slow("llama", 3, {"fsdp_config.dp_shard_size": 1}),
        slow("llama", 2, sizes(tp=2) | TWICE),
        slow("llama", 2, sizes(cp=2) | {"grpo.beta": 0.3}),
        slow("qwen3_moe", 2, sizes(ep=2)),
    ],
    ids=str,
)
def test_other_models_and_layouts_replay_too(family, ranks, keys, talker, config):
    config |= keys | {"model.name_or_path": talker(family)}
    train(config, ranks)
    assert_replay_gives_the_weights(config)


def test_completions_without_an_advantage_are_not_computed(config):
    train(config)
    for logged, (_, lines) in zip(
        oracle.read_metrics(config["output_dir"]),
        groupby(rollouts_of(config["output_dir"]), lambda line: line["step"]),
        strict=True,
    ):
        learned = [line for line in lines if line["advantage"]]
        assert logged["data/step_tokens"] == sum(
            len(line["prompt_ids"] + line["completion_ids"]) for line in learned
        )


class Killed(BaseException):
    pass


def kill_after_step_3(event):
    if isinstance(event, StepEnded) and event.step == 3:
        raise Killed


@pytest.mark.parametrize(
    "keys",
    [{}, slow({"training.precision": "bf16"}), slow({"lora.rank": 4, "model.quantization": "nf4"})],
    ids=str,
)
def test_a_killed_run_resumes_to_the_same_rollouts_and_weights(keys, config, tmp_path):
    config |= keys | TWICE | {"grpo.beta": 0.1, "checkpoint.every_steps": 2, "checkpoint.async_save": False}
    train(config | {"output_dir": tmp_path / "whole"})
    with pytest.raises(Killed):
        train(config | {"training.callbacks": [kill_after_step_3]})
    with (config["output_dir"] / "rollouts.jsonl").open("a") as file:
        file.write('{"step": 4, "rec')
    for changed in ({"generation.temperature": 1}, {"grpo.rewards": config["grpo.rewards"][::-1]}):
        with pytest.raises(InputError, match="differs from this one"):
            train(config | changed)
    train(config)
    assert rollouts_of(config["output_dir"]) == rollouts_of(tmp_path / "whole")
    assert_same_bits(config["output_dir"], tmp_path / "whole")
    # These show the last bits of the sampler's logits, which might have drawn other tokens.
    resumed, whole = (
        [
            (line.get("training/entropy"), line.get("training/sampler_logprob_gap"))
            for line in oracle.read_metrics(run)
        ]
        for run in (config["output_dir"], tmp_path / "whole")
    )
    assert resumed == whole


def counted(completions, prompt, notes, references, log, **_):
    assert notes == [[{"any": "thing"}]] * len(completions) and set(references) == {None}
    notes[0].clear()
    with Path(log[0]).open("a") as file:
        file.write(f"{len(completions)}\n")
    fails = len(Path(log[0]).read_text().split()) == 3
    return [float("nan") if fails and asked == "efghefgh" else 1.0 for asked in prompt]


def test_a_reward_that_fails_stops_all_ranks_at_the_last_good_step(config, tmp_path, capfd):
    records, log = list(map(json.loads, config["data.source"].read_text().splitlines())), tmp_path / "calls"
    write(config["data.source"], [record | {"log": str(log)} for record in records])
    config |= {"grpo.rewards": [counted], "grpo.reward_weights": None, "training.epochs": 1}
    with pytest.raises(
        TrainingError, match=r"(?s)counted returned NaN for .*prompts.jsonl, line 5.*Step 1 is saved"
    ):
        train(config, 2)
    assert log.read_text().split() == ["4", "12", "12"]  # the trial, and each completion once
    assert [path.name for path in config["output_dir"].glob("checkpoints/*")] == ["step_000001"]
    assert command("train", config["output_dir"] / "config.yaml") == 2
    assert "<counted> stands for a function" in capfd.readouterr().err
    assert hp_post_train.train(nested(config)).status == "finished"
    assert "all completions have equal rewards" in capfd.readouterr().err
    assert len(rollouts_of(config["output_dir"])) == 7 * GROUP


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda completions, **_: [1], "returned 1 scores"),
        (lambda completions, answer, **_: answer, "missing a required argument: 'answer'"),
        (lambda **_: 1 / 0, "raised ZeroDivisionError on .*line 1"),
        ("number_match", "no record has one"),
    ],
)
def test_a_reward_is_tried_before_the_weights_load(reward, cause, config):
    (config["model.name_or_path"] / "model.safetensors").unlink()
    with pytest.raises(InputError, match=cause):
        train(config | {"grpo.rewards": [reward], "grpo.reward_weights": None})
    assert not config["output_dir"].exists()


def test_a_users_own_rollouts_file_is_kept(config):
    config["output_dir"].mkdir()
    (config["output_dir"] / "rollouts.jsonl").write_text("mine")
    with pytest.raises(InputError, match="holds rollouts.jsonl"):
        train(config)


def test_the_held_out_reward_is_logged_and_only_training_runs_a_saved_reward(config, chats, tmp_path, capsys):
    marker, file = tmp_path / "ran", tmp_path / "own.py"
    file.write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "def size(completions, references, **_):\n"
        "    return [len(turns[0]['content']) + len(own) for turns, own in zip(completions, references)]\n"
    )
    data, run = oracle.write_chats(tmp_path / "chats.jsonl", chats), config["output_dir"]
    keys = {"data.source": data, "data.eval_fraction": 0.3, "grpo.rewards": ["chrf", f"{file}:size"]}
    train(config | keys | {"checkpoint.export": "best", "generation.max_new_tokens": 2})
    assert "were cut off at generation.max_new_tokens=2" in capsys.readouterr().err
    last = oracle.read_metrics(run)[-1]
    answers = list(map(json.loads, (run / f"eval/step_{last['step']:06}.jsonl").read_text().splitlines()))
    assert last["eval/reward/size"] == pytest.approx(
        fmean(len(a["answer"] + a["reference"]) for a in answers)
    )
    assert last["eval/reward"] == pytest.approx(last["eval/reward/chrf"] + 0.5 * last["eval/reward/size"])
    assert "The best and the worst recent completions" in (run / "report.html").read_text()

    marker.unlink()
    file.write_text(file.read_text() + "# changed, so that it is loaded anew\n")
    assert command("chat", run, "--prompt", "a", "--max-new-tokens", 2) == 0
    assert command("export", run, "--to", tmp_path / "export") == 0
    capsys.readouterr()
    assert command("eval", run, "--json", "grpo={beta: 0}") == 0
    assert list(json.loads(capsys.readouterr().out)["scores"]) == ["chrf"] and not marker.exists()
    assert command("eval", run, f"grpo.rewards=[chrf, '{file}:size']") == 0 and marker.exists()


def test_verify_and_plan_cover_the_step(config, capsys):
    given = arguments(config | {"grpo.beta": 0.1, "generation.temperature": 0.8})
    assert command("verify", *given) == 0
    capsys.readouterr()
    planned = []
    for size in (GROUP, 2 * GROUP):
        assert command("plan", "--json", *given, f"grpo.group_size={size}") == 0
        planned.append(json.loads(capsys.readouterr().out)["candidates"][0]["sampling_memory_gb"] * 2**30)
    longest = len(oracle.as_documents([[{"role": "user", "content": "abcdefgh" * 2}]])[0].ids) + 11 + MOST
    cache = 3 * GROUP * longest * 2 * 2 * 16 * 4  # keys and values of two layers, in fp32
    # The pass over the prompts takes memory too, whatever the group's size.
    assert planned[1] - planned[0] == cache < planned[0]
