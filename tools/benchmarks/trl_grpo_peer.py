"""One GRPO run of TRL: trl_grpo_peer.py MODEL PROMPTS SETTING PRECISION OUT. Writes OUT/run.json."""

import json
import sys
from pathlib import Path
from typing import Any

from trl_peer import Clock, configured, logged

PROMPTS, GROUP, MOST_TOKENS, LR = 2, 8, 64, 1e-6
# Each has the completions in a micro-batch. The last two sample by transformers' continuous batching.
SETTINGS = {
    "batched": PROMPTS * GROUP,
    "accumulating": 4,
    "continuous": 4,
    "continuous-batched": PROMPTS * GROUP,
}
# By default its cache is sized by the machine's memory, which would count against it.
_CACHE = {"num_blocks": 64, "max_batch_tokens": 2048}


def brevity(completions: list[Any], **_: Any) -> list[float]:
    return [-len(turns[0]["content"]) / 100 for turns in completions]


def run(
    model: Any,
    records: list[Any],
    setting: str,
    precision: str,
    out: str,
    keys: dict[str, Any],
    reward: Any,
    **more: Any,
) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    clock = Clock()
    # With continuous batching, TRL casts the weights themselves to bf16, and its autocast fails on the cache.
    is_continuous, in_bf16 = setting.startswith("continuous"), precision == "bf16"
    config = configured(
        GRPOConfig,
        out,
        per_device_train_batch_size=SETTINGS[setting],
        gradient_accumulation_steps=PROMPTS * GROUP // SETTINGS[setting],
        num_generations=GROUP,
        max_steps=len(records) // PROMPTS,
        shuffle_dataset=False,
        learning_rate=LR,
        gradient_checkpointing=False,
        bf16=in_bf16 and not is_continuous,
        use_transformers_continuous_batching=is_continuous,
        transformers_continuous_batching_config=_CACHE,
        model_init_kwargs={
            "dtype": "bfloat16" if in_bf16 and is_continuous else "float32",
            "use_kernels": False,
        },
        **keys,
    )
    trainer = GRPOTrainer(
        model, reward, config, Dataset.from_list(records), callbacks=[clock.callback()], **more
    )
    trainer.train()
    tokens = [round(length * PROMPTS * GROUP) for length in logged(trainer, "completions/mean_length")]
    clock.write_run(out, logged(trainer), tokens)


def main(model: str, prompts: str, setting: str, precision: str, out: str) -> None:
    records = json.loads(Path(prompts).read_text())
    run(model, records, setting, precision, out, {"max_completion_length": MOST_TOKENS}, brevity)


if __name__ == "__main__":
    main(*sys.argv[1:])
