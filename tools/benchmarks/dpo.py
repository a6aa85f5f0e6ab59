"""hp's DPO against TRL's, in turns. tools/benchmarks/README.md gives the method.

uv run --group benchmark python tools/benchmarks/dpo.py DPO_EN_DEMO.json [--rounds N]
"""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import trl_dpo_peer as peer
from against_trl import compare, parse_options
from hp_base import cache_root
from jobs import Run, check_same_job, python, run_app

_PAIRS, _MOST_CHARACTERS = 16, 2000


def _is_short(pair: dict[str, Any]) -> bool:
    prompt = sum(len(turn["value"]) for turn in pair["conversations"])
    return prompt + max(len(pair[side]["value"]) for side in ("chosen", "rejected")) <= _MOST_CHARACTERS


def main() -> None:
    options = parse_options(__doc__, "LLaMA-Factory's dpo_en_demo.json", peer.SETTINGS)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HP_CACHE"] = scratch
        data, tokens = Path(scratch, "pairs.json"), Path(scratch, "tokens.json")
        data.write_text(json.dumps(list(filter(_is_short, json.loads(options.data.read_text())))[:_PAIRS]))
        flags = ("--model", options.model, "--data", data, "--json", f"--show={_PAIRS}")
        tokens.write_text(json.dumps(json.loads(python("-m", "hp_post_train", "data", *flags))["samples"]))

        def ours() -> Run:
            shutil.rmtree(cache_root() / "reference", ignore_errors=True)
            settings = {"training.global_batch_size": peer.BATCH, "optimizer.lr": peer.LR}
            return run_app("hp_post_train", options.model, data, settings)

        compare(options, ours, peer.__file__, tokens, check_same_job)


if __name__ == "__main__":
    main()
