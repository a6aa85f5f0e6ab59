"""One TRL run: trl_peer.py MODEL DATA SETTING PRECISION OUT STEPS BATCH LORA_RANK. Writes OUT/run.json.

DATA holds Alpaca records, or tokens with their labels. A setting that ends in `+allocator` gets hp's.
"""

import json
import os
import resource
import sys
import time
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


def clock() -> tuple[Any, list[float]]:
    """Return a callback, and the list in which it notes when each step ends."""
    import torch
    from transformers import TrainerCallback

    ends = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    return Clock(), ends


def write_run(out: str, trainer: Any, tokens: list[int], ends: list[float]) -> None:
    run = {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "tokens": tokens,
        "seconds": [end - start for start, end in pairwise(ends)],
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    if trainer.is_world_process_zero():
        Path(out, "run.json").write_text(json.dumps(run))


def main(
    model: str, data: str, setting: str, precision: str, out: str, steps: int, batch: int, lora_rank: int
) -> None:
    import torch
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    setting, _, allocator = setting.partition("+")
    if allocator:
        from hp_mesh import keep_freed_memory

        keep_freed_memory()
    (callback, ends), own = clock(), batch // int(os.environ.get("WORLD_SIZE", 1))
    workload = {
        "per_device_train_batch_size": own,
        "gradient_accumulation_steps": own if setting == "accumulating" else 1,
        "max_steps": steps,
        "router_aux_loss_coef": 0.0,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": CLIP,
        "train_sampling_strategy": "sequential",
        "bf16": precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": "float32"},
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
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
    config = SFTConfig(out, **workload | SETTINGS[setting])
    trainer = SFTTrainer(
        subject,
        config,
        train_dataset=records,
        processing_class=processor,
        callbacks=[callback],
        peft_config=lora,
    )
    rows = (
        trainer.data_collator([row])["input_ids"][0] if sees else row["input_ids"]
        for row in trainer.train_dataset
    )
    lengths = list(map(len, rows))
    trainer.train()
    write_run(out, trainer, [sum(lengths[at : at + batch]) for at in range(0, len(lengths), batch)], ends)


if __name__ == "__main__":
    main(*sys.argv[1:6], *map(int, sys.argv[6:]))
