"""One DPO or GRPO run of TRL on images: trl_images_peer.py MODEL RECORDS SETTING PRECISION OUT.

Pairs choose DPO. As on hp's side, the tower is frozen and an image is one tile. Writes OUT/run.json.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import trl_dpo_peer as dpo
import trl_grpo_peer as grpo
from trl_peer import Clock, configured, logged


def _without_last_target(collate: Any, rows: Any) -> Any:
    """TRL would learn the newline after the end token too, which hp does not."""
    batch = collate(rows)
    for mask in batch["completion_mask"]:
        mask[mask.nonzero()[-1]] = 0
    return batch


def _dpo(model: Any, records: Any, setting: str, precision: str, out: str, processor: Any) -> None:
    from trl import DPOConfig, DPOTrainer

    keys = dpo.USUAL | dpo.micro_batches(dpo.SETTINGS[setting]) | {"model_init_kwargs": None}
    clock, config = (
        Clock(),
        configured(DPOConfig, out, learning_rate=dpo.LR, bf16=precision == "bf16", **keys),
    )
    trainer = DPOTrainer(
        model, args=config, train_dataset=records, processing_class=processor, callbacks=[clock.callback()]
    )
    trainer.data_collator = partial(_without_last_target, trainer.data_collator)
    steps = (range(at, at + dpo.BATCH) for at in range(0, len(records), dpo.BATCH))
    batches = (trainer.data_collator([records[at] for at in step]) for step in steps)
    tokens = [int(batch["attention_mask"].sum()) for batch in batches]
    trainer.train()
    clock.write_run(out, logged(trainer), tokens)


def main(name: str, file: str, setting: str, precision: str, out: str) -> None:
    from datasets import Dataset, Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    records = Dataset.from_list(json.loads(Path(file).read_text())).cast_column("image", Image())
    processor = AutoProcessor.from_pretrained(name, padding_side="left")
    processor.image_processor.do_image_splitting = False
    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32", use_kernels=False)
    model.get_encoder("image").requires_grad_(False)
    if "chosen" in records.column_names:
        return _dpo(model, records, setting, precision, out, processor)
    keys = {"max_completion_length": grpo.MOST_TOKENS}
    grpo.run(model, list(records), setting, precision, out, keys, grpo.brevity, processing_class=processor)


if __name__ == "__main__":
    main(*sys.argv[1:])
