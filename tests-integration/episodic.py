"""A tiny model that calls a tool a few times, what it plays with, and the replay of its episodes."""

import asyncio
import copy
import json
import random
import sqlite3
import time
import weakref
from itertools import groupby
from statistics import fmean, stdev

import torch

from hp_testkit import oracle
from hp_testkit.tiny import tiny_model, tiny_tokenizer
from runs import lines_of

# With `drops`, only the last turn keeps its reasoning.
TEMPLATE = (
    "{% if tools %}<|im_start|>{% for t in tools %}{{ t.function.name }} {% endfor %}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:"
    "{% if m.reasoning_content and (loop.last or not drops) %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<call>{"f": "{{ c.function.name }}", "a": {{ c.function.arguments | tojson }}}</call>'
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)
GROUP, MOST = 4, 70
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}}
SCHEMA = {"type": "function", "function": {"name": "double", "parameters": PARAMETERS}}


def save_caller(folder, family="llama"):
    """It thinks, calls `double` once or twice, and answers with a digit. It often misplaces a space."""
    draw, model = random.Random(0), tiny_model(family, hidden_size=64).train()
    tokenizer = tiny_tokenizer(TEMPLATE)

    def lesson():
        chat, drops = (
            [{"role": "user", "content": draw.choice("abcd") + draw.choice(["", "!"])}],
            draw.random() < 0.5,
        )
        for _ in range(draw.randint(0, 2)):
            chat += [call(), {"role": "tool", "content": str(draw.randrange(10))}]
        ends = len(chat) > 1 and draw.random() < 0.6
        chat.append({"role": "assistant", "content": draw.choice("123")} if ends else call())
        texts = [
            tokenizer.apply_chat_template(
                some, tools=[SCHEMA], tokenize=False, drops=drops, add_generation_prompt=opens
            )
            for some, opens in ((chat[:-1], True), (chat, False))
        ]
        prompt, whole = (tokenizer.encode(text.replace('"x": 2', '"x" :2')) for text in texts)
        return torch.tensor(whole), torch.tensor([-100] * len(prompt) + whole[len(prompt) :])

    def call():
        calls = [{"function": {"name": "double", "arguments": {"x": draw.randint(1, 3)}}}]
        return {
            "role": "assistant",
            "content": "",
            "reasoning_content": draw.choice("hm"),
            "tool_calls": calls,
        }

    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.95))
    rate = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 200)
    for _ in range(200):
        ids, labels = zip(*(lesson() for _ in range(6)), strict=True)
        padded = (
            torch.nn.utils.rnn.pad_sequence(some, True, pad) for some, pad in ((ids, 0), (labels, -100))
        )
        model(next(padded), labels=next(padded)).loss.backward()
        optimizer.step()
        rate.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def double(x: int) -> int:
    """Double a number.

    Args:
        x: The number.
    """
    return 2 * x


def slow_double(seconds):
    def slowly(x: int) -> int:
        time.sleep(seconds(x))
        return 2 * x

    slowly.__name__, slowly.__doc__ = "double", double.__doc__
    return slowly


def digits(completions, **_):
    return [float(sum(map(ord, "".join(turn["content"] for turn in turns))) % 5) for turns in completions]


def total(environments, **_):
    return [one._tenth() for one in environments]


class Ledger:
    """SQLite refuses a connection's use on another thread, and cannot be pickled."""

    def __init__(self):
        self._database = sqlite3.connect(":memory:")

    def reset(self, level, **_):
        self.total = level
        return "!" if level else None

    def double(self, x: int) -> int:
        """Double a number.

        Args:
            x: The number.
        """
        (doubled,) = self._database.execute("select 2 * ?", [x]).fetchone()
        self.total += doubled
        return doubled

    def _tenth(self):
        return self.total / 10

    async def get_reward(self):
        self.loop = weakref.ref(asyncio.get_running_loop())
        return self.total % 3


async def agent(client, record):
    turns, score = [{"role": "user", "content": record["prompt"]}], record["level"]
    for _ in range(3):
        asked = {"model": "any", "messages": turns, "tools": [SCHEMA], "temperature": 0}
        turns.append(turn := (await client.chat.completions.create(**asked)).choices[0].message.model_dump())
        for call in turn["tool_calls"] or ():
            x = json.loads(call["function"]["arguments"]).get("x", 0)
            turns.append({"role": "tool", "tool_call_id": call["id"], "content": str(2 * x)})
            score += x
        if not turn["tool_calls"]:
            break
        await asyncio.sleep(0)
    return score


def rollouts_of(run):
    return lines_of(run / "rollouts.jsonl")


def logprobs(model, line):
    """Return those of an episode's sampled tokens, from a pass over each segment alone."""
    found = []
    for segment in line["segments"]:
        ids, drawn = torch.tensor(segment["token_ids"]), torch.tensor(segment["sampled"]).bool()
        every = model(input_ids=ids[None]).logits[0, :-1].double().log_softmax(-1)
        found.append(every[range(len(every)), ids[1:]][drawn[1:]])
    return torch.cat(found)


def loss_of(config, model, lines, old, reference):
    is_gspo, beta, total = config.get("grpo.loss") == "gspo", config.get("grpo.beta", 0), 0
    low, high = (3e-4, 4e-4) if is_gspo else (0.2, 0.2)
    for at, line in enumerate(lines):
        group = [other["reward"] for other in lines[at - at % GROUP :][:GROUP]]
        advantage, new = (line["reward"] - fmean(group)) / (stdev(group) + 1e-4), logprobs(model, line)
        q, u = ((new - old[at]).mean() if is_gspo else new - old[at]).exp(), reference[at] - new
        gain = torch.min(q * advantage, q.clamp(1 - low, 1 + high) * advantage)
        tokens = beta * q * (u.exp() - u - 1) - gain
        total = total + (tokens.mean() if is_gspo else tokens.sum())
    count = sum(sum(segment["sampled"]) for line in lines for segment in line["segments"])
    return total / (len(lines) if is_gspo else count)


def assert_replay_gives_the_weights(config, loss=loss_of):
    run, model = config["output_dir"], oracle.load(config["model.name_or_path"])
    first, start = copy.deepcopy(model), oracle.weights_of(model)
    rates = {"lr": config["optimizer.lr"], "eps": config["optimizer.eps"]}
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, **rates)
    for _, lines in groupby(rollouts_of(run), lambda line: line["step"]):
        lines = list(lines)
        with torch.no_grad():
            old, reference = ([logprobs(one, line) for line in lines] for one in (model, first))
        for _ in range(config.get("grpo.updates_per_step", 1)):
            optimizer.zero_grad()
            loss(config, model, lines, old, reference).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    expected, found = oracle.weights_of(model), oracle.weights_of(oracle.load(run / "model"))
    moved, off = (
        torch.cat([(one[k] - expected[k]).flatten() for k in start]).norm() for one in (start, found)
    )
    assert off < 1e-3 * moved
    assert all(one["training/sampler_logprob_gap"] < 1e-4 for one in oracle.read_metrics(run))
