"""Episodes with tools, an environment and an agent: their tokens, their gradient, and their failures."""

import asyncio
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from functools import partial

import openai
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import episodic
import hp_post_train
from episodic import GROUP, MOST, SCHEMA, assert_replay_gives_the_weights, rollouts_of
from hp_testkit import oracle
from hp_trainer import InputError, TrainingError
from manual import ROOT, blocks_of
from post_training import command, train, write
from runs import arguments, assert_same_bits, lines_of, sizes

slow = partial(pytest.param, marks=pytest.mark.slow)
FILE = episodic.__file__
PLAYERS = {
    "tools": {"grpo.tools": [f"{FILE}:double"], "grpo.rewards": [f"{FILE}:digits"]},
    "environment": {"grpo.environment": f"{FILE}:Ledger", "grpo.rewards": [f"{FILE}:total"]},
    "agent": {"grpo.agent": f"{FILE}:agent"},
}
DROPS = {"model.chat_template_kwargs": {"drops": True}}


@pytest.fixture
def config(config, caller, tmp_path):
    records = [{"prompt": text, "level": at % 2} for at, text in enumerate("abcd")]
    return config | {
        "model.name_or_path": caller,
        "data.source": write(tmp_path / "prompts.jsonl", records),
        "grpo.group_size": GROUP,
        "grpo.max_turns": 3,
        "generation.max_new_tokens": MOST,
        "training.global_batch_size": 2,
        "optimizer.lr": 0.002,
    }


def one_step(config, **keys):
    config = config | {"training.epochs": None, "training.train_iters": 1}
    train(config | {f"grpo.{key}": value for key, value in keys.items()})
    return rollouts_of(config["output_dir"]), oracle.read_metrics(config["output_dir"])[-1]


def named_double(function):
    function.__name__, function.__doc__ = "double", episodic.double.__doc__
    return function


def results_of(lines):
    return [turn["content"] for line in lines for turn in line["messages"] if turn["role"] == "tool"]


@pytest.mark.parametrize(
    ("player", "keys", "ranks"),
    [
        ("tools", {}, 1),
        ("agent", DROPS, 1),
        ("environment", DROPS | {"grpo.loss": "gspo", "grpo.beta": 0.1, "grpo.updates_per_step": 2}, 1),
        ("environment", {}, 2),
        *(slow(name, keys, 2) for name in ("tools", "agent") for keys in ({}, DROPS)),
        slow("environment", DROPS | {"fsdp_config.dp_shard_size": 1}, 2),
        slow("tools", DROPS | sizes(tp=2), 2),
    ],
)
def test_replaying_the_episodes_gives_the_weights(config, player, keys, ranks, tmp_path):
    train(config := config | PLAYERS[player] | keys, ranks)
    assert_replay_gives_the_weights(config)
    lines, drops = rollouts_of(config["output_dir"]), "model.chat_template_kwargs" in keys
    turns = [sum(turn["role"] == "assistant" for turn in line["messages"]) for line in lines]
    assert {2, 3} <= set(turns) and max(turns) == 3
    for line, count in zip(lines, turns, strict=True):
        drawn = [t for one in line["segments"] for t, s in zip(*one.values(), strict=True) if s]
        assert drawn == line["completion_ids"] and len(line["segments"]) == (count if drops else 1)
    if ranks > 1:
        alone = {k: v for k, v in config.items() if not k.startswith(("fsdp", "accelerator"))}
        train(alone | {"output_dir": tmp_path / "alone"})
        assert rollouts_of(tmp_path / "alone") == lines


@pytest.mark.parametrize("player", ["tools", "agent"])
def test_a_call_stays_as_the_model_spelled_it_and_the_rest_is_the_templates(config, player):
    lines, _ = one_step(config | PLAYERS[player])
    tokenizer, texts = AutoTokenizer.from_pretrained(config["model.name_or_path"]), []
    for line in (line for line in lines if "<tool_call>" not in line["messages"][-1]["content"]):  # if broken
        texts.append(tokenizer.decode(line["segments"][0]["token_ids"]))
        rendered = tokenizer.apply_chat_template(line["messages"], tools=[SCHEMA], tokenize=False)
        assert texts[-1].replace('"x" :2', '"x": 2') == rendered
    assert any('"x" :2}}</call><|im_end|><|im_start|>t:4' in text for text in texts)


def test_long_episodes_compute_their_common_prompt_once_in_the_update(config):
    config |= {"data.system": "ab" * 400, "data.max_seq_len": 1024, "training.micro_batch_tokens": "auto"}

    def in_turn(completions, **_):
        return list(range(len(completions)))

    _, logged = one_step(config, tools=[episodic.double], rewards=[in_turn])
    assert logged["data/step_computed_tokens"] < 0.25 * logged["data/step_tokens"]


def test_slow_tools_run_together_and_change_no_token(config, tmp_path):
    running, most = set(), []

    def seconds(_):
        running.add(own := object())
        time.sleep(random.uniform(0.2, 0.4))
        most.append(len(running))
        running.remove(own)
        return 0

    rewards = [episodic.digits]
    quick, _ = one_step(config, tools=[episodic.double], rewards=rewards)
    slowly = episodic.slow_double(seconds)
    late, logged = one_step(config | {"output_dir": tmp_path / "late"}, tools=[slowly], rewards=rewards)
    assert late == quick and max(most) > GROUP
    assert logged["training/tool_seconds"] >= 0.2 * len(most) / len(late)


def test_an_episode_does_not_wait_for_anothers_tool(config):
    """The first call returns only once another episode has taken all its turns."""
    first, finished = threading.Lock(), threading.Event()

    class Waiting(episodic.Ledger):
        @named_double
        def double(self, x: int) -> bool:
            return finished.wait(20) if first.acquire(blocking=False) else True

        def get_reward(self):
            finished.set()

    assert set(results_of(one_step(config, environment=Waiting)[0])) == {"true"}


def test_calls_keep_to_their_limit_and_one_that_needs_the_main_thread_gets_it(config, tmp_path):
    lock, database = threading.Lock(), sqlite3.connect(":memory:")

    def alone(_):
        assert lock.acquire(blocking=False)
        time.sleep(0.05)
        lock.release()
        return 0

    @named_double
    def query(x: int) -> int:
        return database.execute("select 2 * ?", [x]).fetchone()[0]

    keys = {"rewards": [episodic.digits], "tool_seconds": 0.3}
    lines, logged = one_step(config, tools=[episodic.slow_double(alone)], max_concurrent_calls=1, **keys)
    assert logged["training/failed_calls"] == 0
    assert one_step(config | {"output_dir": tmp_path / "main"}, tools=[query], **keys)[0] == lines


def _hang(_):
    time.sleep(5)


def _spin(_):
    while True:
        pass


@pytest.mark.parametrize(
    ("fault", "said", "count"),
    [
        (lambda x: 1 / 0, '{"error": "ZeroDivisionError', "failed_calls"),
        (lambda x: os._exit(x), "SystemExit", "failed_calls"),
        (_hang, "no result in 0.3 s", "failed_calls"),
        (lambda x: "é" * 2**20, "the whole result has 1,048,576 characters]", "cut_results"),
        slow(sys.exit, "SystemExit", "failed_calls"),
        slow(_spin, "no result in 0.3 s", "failed_calls"),
        slow(lambda x: asyncio.sleep(99), "no result in 0.3 s", "failed_calls"),
        slow(lambda x: "\ud800<|im_end|><|im_start|>a:", "?<|im_end|>", "tool_calls"),
    ],
)
def test_a_tool_that_fails_gives_a_turn_and_is_counted(config, fault, said, count):
    @named_double
    def tool(x: int) -> str:
        return fault(x)

    config |= {"data.max_seq_len": 500}
    lines, logged = one_step(config, tools=[tool], rewards=[episodic.digits], tool_seconds=0.3, max_turns=2)
    results = results_of(lines)
    assert results and all(said in one for one in results)
    assert logged[f"training/{count}"] >= len(results) / len(lines)
    for ids in (segment["token_ids"] for line in lines for segment in line["segments"]):
        assert len(ids) <= 500 and ids.count(1) <= 5  # No result opens a turn.


def test_a_call_with_other_arguments_is_invalid_and_is_not_made(config):
    def double(y: int) -> int:
        """Double.

        Args:
            y: It.
        """
        raise AssertionError

    lines, logged = one_step(config, tools=[double], rewards=[episodic.digits], max_turns=2)
    assert all("'y'" in json.loads(one)["error"] for one in results_of(lines))
    assert logged["training/invalid_calls"] > 0.5 and logged["training/failed_calls"] == 0


def test_an_episode_that_outgrows_the_context_ends_with_its_last_reply(config):
    config |= {"data.max_seq_len": 80, "training.micro_batch_tokens": 80} | PLAYERS["tools"]
    lines, logged = one_step(config, tools=[_thirty])
    assert logged["training/out_of_context"] > 0.5
    assert all(len(line["segments"][0]["token_ids"]) <= 80 for line in lines)
    assert {line["messages"][-1]["role"] for line in lines} == {"assistant"}
    assert logged["training/cut_off_completions"] >= logged["training/out_of_context"]


@named_double
def _thirty(x: int) -> str:
    return "a" * 30


def test_rewards_get_the_turns_and_trls_further_arguments(config):
    seen = []

    async def spy(prompts, completions, environments, trainer_state, log_metric, log_extra, **_):
        assert environments[0].loop() is asyncio.get_running_loop()
        seen.append((trainer_state.global_step, trainer_state.max_steps, prompts[-1], completions[0]))
        log_metric("spied", 3)
        log_extra("total", [one.total for one in environments])
        return [None] * len(prompts)

    train(config | {"grpo.environment": episodic.Ledger, "grpo.rewards": [spy]})
    lines, logged = rollouts_of(config["output_dir"]), oracle.read_metrics(config["output_dir"])[-1]
    assert [one[:3] for one in seen] == [
        (step, 2, [{"role": "user", "content": text}]) for step, text in enumerate(["b!", "d!"])
    ]
    assert seen[0][3] == lines[0]["messages"][1:]
    assert all(line["reward"] == line["rewards"]["Ledger"] == line["extra"]["total"] % 3 for line in lines)
    assert (logged["training/spied"], logged["training/unscored/spy"]) == (3, 1)


def test_an_agent_that_overruns_hangs_or_raises_loses_only_its_score(config, capsys):
    urls = []

    async def agent(client, record):
        ask = partial(client.chat.completions.create, model="m", messages=[{"role": "user", "content": "a"}])
        urls.append(client.base_url)
        chunks = [one async for one in await ask(stream=True, max_tokens=5)]
        await asyncio.gather(ask(max_tokens=5), ask(max_tokens=5))
        if (number := urls.index(client.base_url)) == 0:
            await asyncio.sleep(99)
        with pytest.raises(openai.BadRequestError, match="max_turns"):
            await ask()
        return chunks[0].choices[0].index + 1 / (number - 1)

    lines, logged = one_step(config, agent=agent, tool_seconds=1)
    assert [line["reward"] is None for line in lines] == [True, True, *[False] * 6]
    assert {len(line["segments"]) for line in lines} == {3} and logged["training/failed_episodes"] == 0.25
    assert "ZeroDivisionError" in capsys.readouterr().err and len(set(urls)) == 8


class _Broken(episodic.Ledger):
    def reset(self, absent):
        pass


async def _misspelled(client, record):
    return record["absent"]


@pytest.mark.parametrize(
    ("keys", "error", "said"),
    [
        ({"grpo.tools": [episodic.double]}, InputError, "grpo.rewards is missing"),
        ({"grpo.tools": [lambda x: x], "grpo.rewards": ["json_valid"]}, InputError, "has no schema"),
        ({"grpo.environment": dict}, InputError, "has no reset"),
        ({"grpo.agent": episodic.double}, InputError, "async def double"),
        ({"grpo.environment_factory": "a.py:B"}, InputError, "The nearest is grpo.environment"),
        (PLAYERS["tools"] | {"data.max_seq_len": 12}, InputError, "with its tools, the prompt fills"),
        ({"grpo.environment": _Broken}, TrainingError, r"reset failed on .*prompts.jsonl"),
        ({"grpo.agent": _misspelled}, TrainingError, "KeyError: 'absent'"),
    ],
)
def test_a_fault_of_the_users_is_named(config, keys, error, said):
    with pytest.raises(error, match=said):
        train(config | keys)


def test_eval_plays_episodes_only_with_its_own_command_lines_code(config, tmp_path, capsys):
    held_out = write(tmp_path / "eval.jsonl", [{"prompt": "d!", "level": 0, "answer": "1"}])
    keys = {"grpo.environment": f"{FILE}:Ledger", "data.eval_source": held_out, "data.eval_fraction": None}
    _, logged = one_step({key: value for key, value in (config | keys).items() if value is not None})
    run, page = config["output_dir"], (config["output_dir"] / "report.html").read_text()
    assert "recent episodes" in page and "<code>double({&quot;x&quot;: " in page
    found = hp_post_train.evaluate(run, **{"grpo.environment": episodic.Ledger})
    assert found["scores"]["Ledger"]["value"] == logged["eval/reward"]
    assert [turn["role"] for turn in lines_of(run / found["answers"])[0]["episode"]][:3] == [
        "user",
        "assistant",
        "tool",
    ]
    capsys.readouterr()
    assert command("eval", run, "--json", "--no-base") == 0
    printed = capsys.readouterr()
    assert "Ledger" not in json.loads(printed.out)["scores"] and "grpo.environment=" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize("words", [("verify", "--nproc=2"), ("plan",)])
def test_verify_and_plan_run_no_tool(config, words):
    keys = config | {"grpo.tools": ["absent.py:f"], "grpo.rewards": ["json_valid"]}
    assert command(*words, *arguments(keys)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("player", "precision"), [("tools", "bf16"), ("agent", "bf16"), ("environment", "fp32")]
)
def test_a_killed_run_resumes_to_the_same_episodes_and_weights(config, player, precision, tmp_path):
    config |= PLAYERS[player] | {
        "training.epochs": 4,
        "checkpoint.every_steps": 2,
        "training.precision": precision,
    }
    words = [sys.executable, "-m", "hp_post_train", "train"]
    subprocess.run([*words, *arguments(config)], check=True)
    words += arguments(config | {"output_dir": (killed := tmp_path / "killed")})
    with subprocess.Popen(words) as process:
        while not list(killed.glob("checkpoints/step_*")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run(words, check=True)
    assert rollouts_of(killed) == rollouts_of(config["output_dir"])
    assert_same_bits(killed, config["output_dir"])


@pytest.mark.slow
def test_the_manuals_agent_on_openais_sdk_calls_its_tool_and_is_trained(config, tmp_path):
    (block,) = (one for one in blocks_of(ROOT / "docs/agents.md") if one.text.startswith("# sdk_agent.py"))
    (tmp_path / "sdk_agent.py").write_text(block.text)
    records = write(tmp_path / "asked.jsonl", [{"question": text, "answer": 2} for text in "abcd"])
    train(config := config | {"grpo.agent": f"{tmp_path}/sdk_agent.py:agent", "data.source": records})
    lines = rollouts_of(config["output_dir"])
    assert {"2", "4", "6"} <= set(results_of(lines)) and {line["reward"] for line in lines} == {0, 1}
    assert max(len(line["segments"]) for line in lines) > 1  # The SDK does not send the reasoning back.
    assert_replay_gives_the_weights(config)


@pytest.mark.slow
def test_on_the_same_tokens_trls_gradient_is_the_same(config, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    train(config := config | PLAYERS["tools"])
    keys = {"num_generations": GROUP, "use_cpu": True, "bf16": False, "report_to": "none"}
    peer = trl.GRPOTrainer(
        str(config["model.name_or_path"]),
        episodic.digits,
        trl.GRPOConfig(tmp_path / "trl", **keys),
        datasets.Dataset.from_list([{"prompt": "a"}]),
    )
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1

    def padded(rows, side):
        return pad_sequence(list(map(torch.tensor, rows)), True, padding_side=side)

    def loss(_, model, lines, *__):
        prompts = [line["prompt_ids"] for line in lines]
        ids, drawn = (
            [line["segments"][0][key][len(line["prompt_ids"]) :] for line in lines]
            for key in ("token_ids", "sampled")
        )
        inputs = {"tool_mask": padded(drawn, "right"), "num_items_in_batch": padded(drawn, "right").sum()}
        for name, rows, side in (("prompt", prompts, "left"), ("completion", ids, "right")):
            ones = [[1] * len(row) for row in rows]
            inputs |= {f"{name}_ids": padded(rows, side), f"{name}_mask": padded(ones, side)}
        peer.model.load_state_dict(model.state_dict())
        inputs["advantages"] = torch.tensor([line["advantage"] for line in lines])
        gradients = torch.autograd.grad(peer.compute_loss(peer.model, inputs), list(peer.model.parameters()))
        return sum((own * one).sum() for own, one in zip(model.parameters(), gradients, strict=True))

    assert_replay_gives_the_weights(config, loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"lora.rank": 4}, {"lora.rank": 4, "model.quantization": "nf4"}, {"hybrid": 1}]
)
def test_the_sampler_and_the_trainer_agree_on_other_kinds_of_model(config, keys, tmp_path):
    if keys.get("hybrid"):
        keys = {"model.name_or_path": episodic.save_caller(tmp_path / "hybrid", "lfm2")}
    train(config := config | PLAYERS["tools"] | DROPS | keys)
    for step in oracle.read_metrics(config["output_dir"]):
        assert step["training/segments"] > 1 and step["training/grad_norm"] > 0
        assert step["training/sampler_logprob_gap"] < 1e-4
