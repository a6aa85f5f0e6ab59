"""One TRL run of the speed workload: trl_peer.py MODEL DATA SETTING PRECISION OUT. Writes OUT/run.json."""

import json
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
    "accumulating": {**_LEAN, "per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
}


def as_chat(record: dict[str, str]) -> dict[str, Any]:
    user = "\n".join(filter(None, (record["instruction"], record.get("input"))))
    return {
        "prompt": [{"role": "user", "content": user}],
        "completion": [{"role": "assistant", "content": record["output"]}],
    } | ({"image": record["image"]} if "image" in record else {})


def main(model: str, data: str, setting: str, precision: str, out: str) -> None:
    import torch
    from datasets import Dataset, Image
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    workload = {
        "per_device_train_batch_size": BATCH,
        "max_steps": STEPS,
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
    config = SFTConfig(out, **workload | SETTINGS[setting])
    trainer = SFTTrainer(
        subject, config, train_dataset=records, processing_class=processor, callbacks=[Clock()]
    )
    rows = (
        trainer.data_collator([row])["input_ids"][0] if sees else row["input_ids"]
        for row in trainer.train_dataset
    )
    lengths = list(map(len, rows))
    trainer.train()
    run = {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "tokens": [sum(lengths[at : at + BATCH]) for at in range(0, len(lengths), BATCH)],
        "seconds": [end - start for start, end in pairwise(ends)],
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    Path(out, "run.json").write_text(json.dumps(run))


if __name__ == "__main__":
    main(*sys.argv[1:])
