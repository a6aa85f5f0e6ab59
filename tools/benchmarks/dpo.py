"""hp's DPO against TRL's, in turns. docs/performance.md gives the method.

uv run --group benchmark python tools/benchmarks/dpo.py DPO_EN_DEMO.json [--rounds N]
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hp_mesh import cache_root, choose_device
from jobs import Run, check_same_job, python, run_app, show, show_medians
from speed import LOSS_TOLERANCE
from trl_dpo_peer import BATCH, LR, SETTINGS
from workloads import MODEL

_PAIRS, _MOST_CHARACTERS = 16, 2000


def _is_short(pair: dict[str, Any]) -> bool:
    prompt = sum(len(turn["value"]) for turn in pair["conversations"])
    return prompt + max(len(pair[side]["value"]) for side in ("chosen", "rejected")) <= _MOST_CHARACTERS


def _theirs(model: str, tokens: Path, setting: str, precision: str) -> Run:
    with tempfile.TemporaryDirectory() as out:
        python(Path(__file__).with_name("trl_dpo_peer.py"), model, tokens, setting, precision, out)
        return Run(**json.loads(Path(out, "run.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="LLaMA-Factory's dpo_en_demo.json")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peers", nargs="*", choices=list(SETTINGS), default=["accumulating"])
    options, device, runs = parser.parse_args(), choose_device(), dict[str, list[Run]]()
    precision = "bf16" if device.fast_bf16 else "fp32"
    print(f"{device.name}, {precision}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HP_CACHE"], data, tokens = (
            scratch,
            Path(scratch, "pairs.json"),
            Path(scratch, "tokens.json"),
        )
        data.write_text(json.dumps(list(filter(_is_short, json.loads(options.data.read_text())))[:_PAIRS]))
        shown = python(
            "-m",
            "hp_post_train",
            "data",
            "--model",
            options.model,
            "--data",
            data,
            "--json",
            f"--show={_PAIRS}",
        )
        tokens.write_text(json.dumps(json.loads(shown)["samples"]))
        for _ in range(options.rounds):
            shutil.rmtree(cache_root() / "reference", ignore_errors=True)
            settings = {"training.global_batch_size": BATCH, "optimizer.lr": LR}
            runs.setdefault("hp", []).append(
                ours := show("hp", run_app("hp_post_train", options.model, data, settings))
            )
            for setting in options.peers:
                peer = show(name := f"TRL {setting}", _theirs(options.model, tokens, setting, precision))
                check_same_job(ours, peer, name, LOSS_TOLERANCE)
                runs.setdefault(name, []).append(peer)
    show_medians(runs)


if __name__ == "__main__":
    main()
