"""One GRPO run of TRL: trl_grpo_peer.py MODEL PROMPTS SETTING PRECISION OUT. Writes OUT/run.json."""

import json
import sys
from pathlib import Path
from typing import Any

from trl_peer import clock, write_run

PROMPTS, GROUP, MOST_TOKENS, LR = 2, 8, 64, 1e-6
SETTINGS = {"batched": PROMPTS * GROUP, "accumulating": 4}  # the completions in a micro-batch


def brevity(completions: list[Any], **_: Any) -> list[float]:
    return [-len(turns[0]["content"]) / 100 for turns in completions]


def main(model: str, prompts: str, setting: str, precision: str, out: str) -> None:
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    records, (callback, ends) = json.loads(Path(prompts).read_text()), clock()
    config = GRPOConfig(
        out,
        per_device_train_batch_size=SETTINGS[setting],
        gradient_accumulation_steps=PROMPTS * GROUP // SETTINGS[setting],
        num_generations=GROUP,
        max_completion_length=MOST_TOKENS,
        max_steps=len(records) // PROMPTS,
        shuffle_dataset=False,
        learning_rate=LR,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        bf16=precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(model, brevity, config, Dataset.from_list(records), callbacks=[callback])
    trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    write_run(out, trainer, [round(length * PROMPTS * GROUP) for length in lengths], ends)


if __name__ == "__main__":
    main(*sys.argv[1:])
