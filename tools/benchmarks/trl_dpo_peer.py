"""One DPO run of TRL: trl_dpo_peer.py MODEL TOKENS SETTING PRECISION OUT. Writes OUT/run.json.

TOKENS holds what `hp-post-train data --json` shows as its samples, so both sides learn the same targets.
"""

import json
import sys
from pathlib import Path
from typing import Any

from trl_peer import clock, write_run

BATCH, LR = 4, 1e-6
SETTINGS = {"accumulating": 1, "batched": BATCH}  # the pairs in a micro-batch


def as_pair(chosen: dict[str, Any], rejected: dict[str, Any]) -> dict[str, list[int]]:
    def targets(sample: dict[str, Any]) -> list[int]:
        return [token for token, weight in zip(sample["input_ids"], sample["weights"], strict=True) if weight]

    prompt = chosen["input_ids"][: chosen["weights"].index(1)]
    return {"prompt_ids": prompt, "chosen_ids": targets(chosen), "rejected_ids": targets(rejected)}


def train(model: str, samples: list[dict[str, Any]], out: str, callbacks: list[Any], **settings: Any) -> Any:
    """Return TRL's trainer once it has trained on the samples, in their order."""
    import torch
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    usual = {
        "num_train_epochs": 1,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "max_length": None,
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": "float32"},
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    pairs = Dataset.from_list(list(map(as_pair, samples[::2], samples[1::2])))
    trainer = OnTokens(
        model, args=DPOConfig(out, **usual | settings), train_dataset=pairs, callbacks=callbacks
    )
    trainer.train()
    return trainer


def main(model: str, tokens: str, setting: str, precision: str, out: str) -> None:
    samples, size = json.loads(Path(tokens).read_text()), SETTINGS[setting]
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": BATCH // size}
    callback, ends = clock()
    trainer = train(model, samples, out, [callback], learning_rate=LR, bf16=precision == "bf16", **sizes)
    lengths = [len(sample["input_ids"]) for sample in samples]
    write_run(
        out, trainer, [sum(lengths[at : at + 2 * BATCH]) for at in range(0, len(lengths), 2 * BATCH)], ends
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
