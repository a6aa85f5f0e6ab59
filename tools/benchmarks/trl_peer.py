"""One TRL run: trl_peer.py MODEL DATA SETTING PRECISION STEPS BATCH LORA_RANK OUT. Writes OUT/run.json.

DATA holds Alpaca records, or tokens with their labels.
The other peers share this file's helpers, some of them in an environment without hp.
"""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

STEPS, BATCH, LR, CLIP = 5, 8, 2e-5, 1.0
_LEAN = {"activation_checkpointing": False, "pad_to_multiple_of": None}
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "padded": _LEAN,
    "padding-free": {**_LEAN, "padding_free": True, "max_length": None},
    "accumulating": {**_LEAN, "per_device_train_batch_size": 1},
}


def as_chat(record: dict[str, Any]) -> dict[str, Any]:
    if "input_ids" in record:
        return record
    user = "\n".join(filter(None, (record["instruction"], record.get("input"))))
    return {
        "prompt": [{"role": "user", "content": user}],
        "completion": [{"role": "assistant", "content": record["output"]}],
    } | ({"image": record["image"]} if "image" in record else {})


def with_labels(sample: dict[str, Any]) -> dict[str, list[int]]:
    """Turn one of hp's samples into transformers' form."""
    pairs = zip(sample["input_ids"], sample["weights"], strict=True)
    return {
        "input_ids": sample["input_ids"],
        "labels": [token if weight else -100 for token, weight in pairs],
    }


def configured(kind: Any, out: object, **own: Any) -> Any:
    """Return a TRL config of this kind that trains at a constant rate, logs each step and saves nothing."""
    import torch

    usual = {"lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    return kind(str(out), **usual | {"use_cpu": not torch.cuda.is_available()} | own)


class Clock:
    """Notes when each step ends, once the device is idle, and then writes what was measured."""

    def __init__(self) -> None:
        self.ends = [time.perf_counter()]

    def step_ended(self, *_: Any, **__: Any) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def callback(self) -> Any:
        from transformers import TrainerCallback

        class OnStepEnd(TrainerCallback):
            on_step_end = self.step_ended

        return OnStepEnd()

    def write_run(self, out: object, losses: list[float], tokens: list[int], **further: float) -> None:
        """Write OUT/run.json. Unless `further` has `peak_gb`, that is the peak of resident memory."""
        seconds = [end - start for start, end in pairwise(self.ends)]
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        run = {"losses": losses, "tokens": tokens, "seconds": seconds, "peak_gb": resident}
        Path(str(out), "run.json").write_text(json.dumps(run | further))


def logged(trainer: Any, key: str = "loss") -> list[float]:
    """Return what a trainer has logged under this key in each step."""
    return [line[key] for line in trainer.state.log_history if "loss" in line]


def step_tokens(rows: Iterable[Any], batch: int) -> list[int]:
    """Return the number of tokens in each step's `batch` rows."""
    lengths = [len(row["input_ids"]) for row in rows]
    return [sum(lengths[at : at + batch]) for at in range(0, len(lengths), batch)]


def _without_last_target(collate: Callable[[Any], Any], rows: Any) -> Any:
    """TRL would learn the newline after the end token too, which hp does not."""
    batch = collate(rows)
    for labels in batch["labels"]:
        labels[(labels != -100).nonzero()[-1]] = -100
    return batch


def main(
    model: str, data: str, setting: str, precision: str, steps: int, batch: int, lora_rank: int, out: str
) -> None:
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    clock = Clock()
    workload = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": batch if setting == "accumulating" else 1,
        "max_steps": steps,
        "router_aux_loss_coef": 0.0,
        "learning_rate": LR,
        "max_grad_norm": CLIP,
        "train_sampling_strategy": "sequential",
        "bf16": precision == "bf16",
        "model_init_kwargs": {"dtype": "float32", "use_kernels": False},
    }
    records = Dataset.from_list([as_chat(record) for record in json.loads(Path(data).read_text())])
    sees, subject, processor = "image" in records.column_names, model, None
    if sees:
        records, processor = records.cast_column("image", Image()), AutoProcessor.from_pretrained(model)
        processor.image_processor.do_image_splitting = False
        subject = AutoModelForImageTextToText.from_pretrained(model, **workload.pop("model_init_kwargs"))
        subject.get_encoder("image").requires_grad_(False)
    if "input_ids" in records.column_names:
        workload["max_length"] = None
    lora = (
        LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
        if lora_rank
        else None
    )
    trainer = SFTTrainer(
        subject,
        configured(SFTConfig, out, **workload | SETTINGS[setting]),
        train_dataset=records,
        processing_class=processor,
        callbacks=[clock.callback()],
        peft_config=lora,
    )
    if sees:
        trainer.data_collator = partial(_without_last_target, trainer.data_collator)
    collated = ({"input_ids": trainer.data_collator([row])["input_ids"][0]} for row in trainer.train_dataset)
    tokens = step_tokens(collated if sees else trainer.train_dataset, batch)
    trainer.train()
    clock.write_run(out, logged(trainer), tokens)


if __name__ == "__main__":
    main(*sys.argv[1:5], *map(int, sys.argv[5:-1]), sys.argv[-1])
