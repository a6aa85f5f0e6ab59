"""TRL's GRPO with a tool: trl_episodes_peer.py MODEL PROMPTS SETTING PRECISION OUT. Writes OUT/run.json."""

import json
import os
import random
import sys
import time
from pathlib import Path
from typing import Any

from trl_grpo_peer import GROUP, run
from words import sentences

TURNS, TURN_TOKENS, MOST_TOKENS = 4, 48, 1536
SLEEP = "HP_BENCHMARK_TOOL_SECONDS"


def search(query: str) -> str:
    """Search the archive.

    Args:
        query: The words to look for.
    """
    time.sleep(float(os.environ.get(SLEEP, 0)))
    return sentences(random.Random(query), 90)


def brevity(completions: list[Any], **_: Any) -> list[float]:
    """It differs within every group, so that no episode's gradient is zero."""
    return [-len(json.dumps(turns[-1])) / 100 + at % GROUP / 1000 for at, turns in enumerate(completions)]


def main(model: str, prompts: str, setting: str, precision: str, out: str) -> None:
    keys = {"max_completion_length": MOST_TOKENS, "max_tool_calling_iterations": TURNS - 1}
    keys_of_a_turn = {"generation_kwargs": {"max_new_tokens": TURN_TOKENS}}
    records = json.loads(Path(prompts).read_text())
    run(model, records, setting, precision, out, keys | keys_of_a_turn, brevity, tools=[search])


if __name__ == "__main__":
    main(*sys.argv[1:])
