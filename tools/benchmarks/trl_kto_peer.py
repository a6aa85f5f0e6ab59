"""One KTO run of TRL: trl_kto_peer.py MODEL TOKENS SETTING PRECISION OUT. Writes OUT/run.json.

TOKENS holds hp's samples, each with its record's `label`.
"""

import json
import sys
from pathlib import Path
from typing import Any

from trl_dpo_peer import BATCH, LR, USUAL, as_pair, micro_batches, on_tokens
from trl_peer import Clock, configured, logged, step_tokens

SETTINGS = {"accumulating": 2, "batched": BATCH}  # It refuses one record at a time.


def _row(sample: dict[str, Any], previous: dict[str, Any]) -> dict[str, Any]:
    prompt, own, other = as_pair(sample, previous).values()
    return {"prompt_ids": prompt, "completion_ids": own, "KL_completion_ids": other, "label": sample["label"]}


def main(model: str, tokens: str, setting: str, precision: str, out: str) -> None:
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    samples, clock = json.loads(Path(tokens).read_text()), Clock()
    steps = (samples[at : at + BATCH] for at in range(0, len(samples), BATCH))
    rows = Dataset.from_list([_row(one, step[at - 1]) for step in steps for at, one in enumerate(step)])
    own = {"learning_rate": LR, "bf16": precision == "bf16", **micro_batches(SETTINGS[setting])}
    config = configured(KTOConfig, out, **USUAL | own)
    trainer = on_tokens(KTOTrainer)(model, args=config, train_dataset=rows, callbacks=[clock.callback()])
    trainer.train()
    clock.write_run(out, logged(trainer), step_tokens(samples, BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
