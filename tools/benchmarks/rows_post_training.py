"""The scoreboard's rows for preferences, distillation, GRPO and episodes."""

import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest.mock import patch

import trl_distill_peer as distill
import trl_dpo_peer as dpo
import trl_episodes_peer as episodes
import trl_grpo_peer as grpo
import trl_images_peer as images
import trl_kto_peer as kto
import trl_reward_peer as reward
from contests import Bench, Contest, Row
from jobs import Run, fetched, precision, python, run_app, run_peer, samples_of
from rows_sft import ALPACA, VLM, write_picture
from words import sentences

_APP = "hp_post_train"
_MOST_CHARACTERS, _LESSONS = 2000, 48
_ONE_TILE = {"data.processor.do_image_splitting": "false"}
_SYSTEM = {"role": "system", "content": sentences(random.Random(0), 390)}


def _ours(model: object, data: Path, settings: Mapping[str, object]) -> Run:
    # A cache would hold the reference's passes of the round before.
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, HP_CACHE=cache):
        return run_app(_APP, model, data, settings)


def _trl(script: str, settings: Iterable[str], model: object, data: Path) -> dict[str, Callable[[], Run]]:
    return {f"TRL {one}": partial(run_peer, script, model, data, one, precision()) for one in settings}


def _check_sampled(tolerance: float, ours: Run, theirs: Run, name: str) -> None:
    if abs(sum(ours.tokens) - sum(theirs.tokens)) > tolerance * sum(theirs.tokens):
        sys.exit(f"void: hp sampled {ours.tokens} tokens, and {name} {theirs.tokens}")


def _is_short(pair: dict[str, Any]) -> bool:
    prompt = sum(len(turn["value"]) for turn in pair["conversations"])
    return prompt + max(len(pair[side]["value"]) for side in ("chosen", "rejected")) <= _MOST_CHARACTERS


def _on_records(
    bench: Bench, file: str, keys: Mapping[str, object] = {}, wanted: Callable[[Any], bool] = bool
) -> tuple[Callable[[], Run], Path]:
    batch = dpo.BATCH * bench.scale
    data = bench.write(bench.draw(file, bench.steps(4) * batch, wanted))
    settings = {"training.global_batch_size": batch, "optimizer.lr": dpo.LR, **keys}
    return partial(_ours, bench.model, data, settings), data


def _on_pairs(method: str, peer: str, rate: float, bench: Bench) -> Contest:
    keys = {"method": method, "optimizer.lr": rate}
    ours, data = _on_records(bench, "dpo_en_demo.json", keys, _is_short)
    tokens = bench.write(samples_of(_APP, bench.model, data, keys), "tokens.json")
    return Contest(ours, _trl(peer, dpo.SETTINGS, bench.model, tokens))


def _kto(bench: Bench) -> Contest:
    def is_short(record: dict[str, Any]) -> bool:
        return sum(len(turn["content"]) for turn in record["messages"]) <= _MOST_CHARACTERS

    ours, data = _on_records(bench, "kto_en_demo.json", wanted=is_short)
    pairs = zip(samples_of(_APP, bench.model, data), json.loads(data.read_text()), strict=True)
    tokens = bench.write((sample | {"label": record["label"]} for sample, record in pairs), "tokens.json")
    return Contest(ours, _trl(kto.__file__, kto.SETTINGS, bench.model, tokens))


def _distill(bench: Bench) -> Contest:
    keys = {"distill.teacher": fetched(distill.TEACHER)}
    ours, data = _on_records(bench, ALPACA, keys)
    tokens = bench.write(samples_of(_APP, bench.model, data, keys), "tokens.json")
    return Contest(ours, _trl(distill.__file__, dpo.SETTINGS, bench.model, tokens))


def _grpo_keys(bench: Bench, script: str) -> dict[str, object]:
    return {
        "grpo.rewards": f"{script}:brevity",
        "grpo.group_size": grpo.GROUP,
        "training.global_batch_size": grpo.PROMPTS * bench.scale,
        "optimizer.lr": grpo.LR,
    }


def _on_prompts(
    bench: Bench, model: object, prompts: list[Any], keys: Mapping[str, object], script: str, tolerance: float
) -> Contest:
    data = bench.write({"prompt": prompt} for prompt in prompts)
    ours = partial(run_app, _APP, model, data, {**_grpo_keys(bench, script), **keys})
    return Contest(ours, _trl(script, grpo.SETTINGS, model, data), partial(_check_sampled, tolerance))


def _grpo(bench: Bench) -> Contest:
    records = bench.draw("gsm8k_test_300.jsonl", bench.steps(4) * grpo.PROMPTS * bench.scale)
    prompts = [[{"role": "user", "content": record["question"]}] for record in records]
    keys = {"generation.max_new_tokens": grpo.MOST_TOKENS}
    return _on_prompts(bench, bench.model, prompts, keys, grpo.__file__, 0.1)


def _with_images(bench: Bench, records: list[dict[str, Any]]) -> Path:
    return bench.write(
        one | {"image": str(write_picture(bench.scratch, at))} for at, one in enumerate(records)
    )


def _asked(record: dict[str, Any]) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": record["instruction"]}]}


def _dpo_on_images(bench: Bench) -> Contest:
    model, batch = fetched(VLM), dpo.BATCH * bench.scale
    records = bench.draw(ALPACA, bench.steps(3) * batch, lambda one: 150 < len(one["output"]) < 700)
    answers = [[{"role": "assistant", "content": one["output"]}] for one in records]
    pairs = [
        _asked(one) | {"chosen": answers[at], "rejected": answers[at - 1]} for at, one in enumerate(records)
    ]
    data, keys = _with_images(bench, pairs), {"training.global_batch_size": batch, "optimizer.lr": dpo.LR}
    return Contest(
        partial(_ours, model, data, keys | _ONE_TILE), _trl(images.__file__, dpo.SETTINGS, model, data)
    )


def _grpo_on_images(bench: Bench) -> Contest:
    model, count = fetched(VLM), bench.steps(3) * grpo.PROMPTS * bench.scale
    data = _with_images(bench, [_asked({"instruction": "Describe this image in detail."})] * count)
    keys = _grpo_keys(bench, grpo.__file__) | _ONE_TILE | {"generation.max_new_tokens": grpo.MOST_TOKENS}
    settings = [one for one in grpo.SETTINGS if not one.startswith("continuous")]  # That takes no images.
    peers = _trl(images.__file__, settings, model, data)
    return Contest(partial(run_app, _APP, model, data, keys), peers, partial(_check_sampled, 0.15))


def _prompt(draw: random.Random) -> list[dict[str, Any]]:
    return [_SYSTEM, {"role": "user", "content": sentences(draw, 12)}]


def _lesson(draw: random.Random) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    turns = _prompt(draw)
    for _ in range(episodes.TURNS - 1):
        query = sentences(draw, 10)
        call = {"type": "function", "function": {"name": "search", "arguments": {"query": query}}}
        turns += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": episodes.search(query)},
        ]
    answer = {"role": "assistant", "content": sentences(draw, 24)}
    return {"messages": [*turns, answer], "tools": [get_json_schema(episodes.search)]}


def _taught(model: str, folder: Path) -> Path:
    """Teach the model to call the tool, on a template that TRL can parse."""
    if (copy := folder / "tool_user").exists():
        return copy
    draw, lessons = random.Random(1), folder / "lessons.json"
    lessons.write_text(json.dumps([_lesson(draw) for _ in range(_LESSONS)]))
    template = files("trl") / "chat_templates" / "qwen2_5.jinja"
    keys = ("training.epochs=1", "training.global_batch_size=2", "optimizer.lr=3e-4", "data.eval_fraction=0")
    flags = ("--model", model, "--data", lessons, "--out", folder / "taught")
    python("-m", "hp_text_sft", "train", *flags, f"model.chat_template={template}", *keys)
    # The export's template has gained the system prompt, and TRL knows a template by its exact text.
    (folder / "taught" / "model" / "chat_template.jinja").write_bytes(template.read_bytes())
    (folder / "taught" / "model").rename(copy)
    shutil.rmtree(folder / "taught")
    return copy


def _episodes(bench: Bench) -> Contest:
    draw = random.Random(2 + bench.seed)
    prompts = [_prompt(draw) for _ in range(bench.steps(3) * grpo.PROMPTS * bench.scale)]
    keys = {
        "grpo.tools": f"{episodes.__file__}:search",
        "grpo.max_turns": episodes.TURNS,
        "generation.max_new_tokens": episodes.TURN_TOKENS,
        "data.max_seq_len": episodes.MOST_TOKENS,
    }
    return _on_prompts(bench, _taught(bench.model, bench.kept), prompts, keys, episodes.__file__, 0.15)


def _slow_tools(bench: Bench) -> Contest:
    quick = _episodes(bench)

    def ours() -> Run:
        with patch.dict(os.environ, {episodes.SLEEP: "1"}):
            return quick.ours()

    return Contest(ours, {"hp with instant tools": quick.ours}, quick.check, in_seconds=True)


ROWS: dict[str, Row] = {
    "dpo": partial(_on_pairs, "dpo", dpo.__file__, dpo.LR),
    "reward": partial(_on_pairs, "reward", reward.__file__, reward.LR),
    "kto": _kto,
    "distill": _distill,
    "grpo": _grpo,
    "dpo-images": _dpo_on_images,
    "grpo-images": _grpo_on_images,
    "episodes": _episodes,
    "slow-tools": _slow_tools,
}
