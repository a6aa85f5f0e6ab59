"""hp's GRPO with a tool against TRL's, in turns. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/episodes.py FOLDER [--rounds N]
"""

import json
import os
import random
import shutil
import sys
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

import trl_episodes_peer as peer
import trl_grpo_peer
from against_trl import compare, parse_options
from jobs import Run, python, run_app
from words import sentences

_LESSONS, _STEPS, _TOKEN_TOLERANCE = 48, 3, 0.15
_SYSTEM = {"role": "system", "content": sentences(random.Random(0), 390)}


def _prompt(draw: random.Random) -> list[dict[str, Any]]:
    return [_SYSTEM, {"role": "user", "content": sentences(draw, 12)}]


def _lesson(draw: random.Random) -> dict[str, Any]:
    turns = _prompt(draw)
    for _ in range(peer.TURNS - 1):
        query = sentences(draw, 10)
        call = {"type": "function", "function": {"name": "search", "arguments": {"query": query}}}
        turns += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": peer.search(query)},
        ]
    answer = {"role": "assistant", "content": sentences(draw, 24)}
    return {"messages": [*turns, answer], "tools": [get_json_schema(peer.search)]}


def _taught(model: str, folder: Path) -> Path:
    """Teach the model to call the tool, on a template that TRL can parse. A finished run is kept."""
    draw, lessons = random.Random(1), folder / "lessons.json"
    lessons.write_text(json.dumps([_lesson(draw) for _ in range(_LESSONS)]))
    template = files("trl") / "chat_templates" / "qwen2_5.jinja"
    keys = ("training.epochs=1", "training.global_batch_size=2", "optimizer.lr=3e-4", "data.eval_fraction=0")
    flags = ("--model", model, "--data", lessons, "--out", folder / "taught")
    python("-m", "hp_text_sft", "train", *flags, f"model.chat_template={template}", *keys)
    # The export's template has gained the system prompt, and TRL knows a template by its exact text.
    copy = Path(shutil.copytree(folder / "taught" / "model", folder / "model", dirs_exist_ok=True))
    (copy / "chat_template.jinja").write_bytes(template.read_bytes())
    return copy


def _check(ours: Run, theirs: Run, name: str) -> None:
    if abs(sum(ours.tokens) - sum(theirs.tokens)) > _TOKEN_TOLERANCE * sum(theirs.tokens):
        sys.exit(f"void: hp sampled {ours.tokens} tokens, and {name} {theirs.tokens}")


def main() -> None:
    options = parse_options(
        __doc__, "a folder for the model that it teaches the tool", trl_grpo_peer.SETTINGS
    )
    options.data.mkdir(parents=True, exist_ok=True)
    options.model, draw, data = (
        _taught(options.model, options.data),
        random.Random(2),
        options.data / "prompts.json",
    )
    data.write_text(json.dumps([{"prompt": _prompt(draw)} for _ in range(_STEPS * trl_grpo_peer.PROMPTS)]))
    settings = {
        "grpo.tools": f"{peer.__file__}:search",
        "grpo.rewards": f"{peer.__file__}:brevity",
        "grpo.group_size": trl_grpo_peer.GROUP,
        "grpo.max_turns": peer.TURNS,
        "generation.max_new_tokens": peer.TURN_TOKENS,
        "data.max_seq_len": peer.MOST_TOKENS,
        "training.global_batch_size": trl_grpo_peer.PROMPTS,
        "optimizer.lr": trl_grpo_peer.LR,
    }
    runs, ours = list[Run](), partial(run_app, "hp_post_train", options.model, data, settings)
    compare(options, lambda: runs.append(ours()) or runs[-1], peer.__file__, data, _check)
    os.environ[peer.SLEEP] = "1"
    quick, slow = (fmean(run.seconds[1:]) for run in (runs[-1], ours()))
    print(f"a step takes {quick:.1f} s, and {slow:.1f} s if each of {peer.TURNS - 1} calls sleeps for 1 s")


if __name__ == "__main__":
    main()
