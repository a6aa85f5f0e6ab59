"""One DPO run of TRL: trl_dpo_peer.py MODEL TOKENS SETTING PRECISION OUT. Writes OUT/run.json.

TOKENS holds what `hp-post-train data --json` shows as its samples, so both sides learn the same targets.
"""

import json
import sys
from pathlib import Path
from typing import Any

from trl_peer import Clock, configured, logged, step_tokens

BATCH, LR = 4, 1e-6
SETTINGS = {"accumulating": 1, "batched": BATCH}  # the pairs in a micro-batch
USUAL = {
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "max_length": None,
    "gradient_checkpointing": False,
    "model_init_kwargs": {"dtype": "float32", "use_kernels": False},
}


def as_pair(chosen: dict[str, Any], rejected: dict[str, Any]) -> dict[str, list[int]]:
    def targets(sample: dict[str, Any]) -> list[int]:
        return [token for token, weight in zip(sample["input_ids"], sample["weights"], strict=True) if weight]

    prompt = chosen["input_ids"][: chosen["weights"].index(1)]
    return {"prompt_ids": prompt, "chosen_ids": targets(chosen), "rejected_ids": targets(rejected)}


def micro_batches(size: int) -> dict[str, int]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": BATCH // size}


def on_tokens(trainer: Any) -> Any:
    """Return a subclass that takes its rows as they are."""
    return type("OnTokens", (trainer,), {"_prepare_dataset": lambda self, dataset, *_, **__: dataset})


def train(model: str, samples: list[dict[str, Any]], out: str, callbacks: list[Any], **settings: Any) -> Any:
    """Return TRL's trainer once it has trained on the samples, in their order."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = Dataset.from_list(list(map(as_pair, samples[::2], samples[1::2])))
    config = configured(DPOConfig, out, **USUAL | settings)
    trainer = on_tokens(DPOTrainer)(model, args=config, train_dataset=pairs, callbacks=callbacks)
    trainer.train()
    return trainer


def main(model: str, tokens: str, setting: str, precision: str, out: str) -> None:
    samples, sizes = json.loads(Path(tokens).read_text()), micro_batches(SETTINGS[setting])
    clock, bf16 = Clock(), precision == "bf16"
    trainer = train(model, samples, out, [clock.callback()], learning_rate=LR, bf16=bf16, **sizes)
    clock.write_run(out, logged(trainer), step_tokens(samples, 2 * BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
