"""hp's GRPO against TRL's, in turns. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/grpo.py GSM8K.jsonl [--rounds N]
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import trl_grpo_peer as peer
from against_trl import compare, parse_options
from jobs import Run, run_app

_QUESTIONS, _TOKEN_TOLERANCE = 8, 0.1


def _check(ours: Run, theirs: Run, name: str) -> None:
    if abs(sum(ours.tokens) - sum(theirs.tokens)) > _TOKEN_TOLERANCE * sum(theirs.tokens):
        sys.exit(f"void: hp sampled {ours.tokens} tokens, and {name} {theirs.tokens}")


def main() -> None:
    options = parse_options(__doc__, "GSM8K's questions, as JSON Lines", peer.SETTINGS)
    questions = [json.loads(line)["question"] for line in options.data.read_text().splitlines()[:_QUESTIONS]]
    settings = {
        "grpo.rewards": f"{peer.__file__}:brevity",
        "grpo.group_size": peer.GROUP,
        "generation.max_new_tokens": peer.MOST_TOKENS,
        "training.global_batch_size": peer.PROMPTS,
        "optimizer.lr": peer.LR,
    }
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "prompts.json")
        data.write_text(json.dumps([{"prompt": [{"role": "user", "content": text}]} for text in questions]))
        ours = partial(run_app, "hp_post_train", options.model, data, settings)
        compare(options, ours, peer.__file__, data, _check)


if __name__ == "__main__":
    main()
