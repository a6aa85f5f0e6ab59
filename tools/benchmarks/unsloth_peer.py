"""One Unsloth run, in its own environment: unsloth_peer.py MODEL TOKENS PRECISION OUT STEPS BATCH RANK 4BIT.

TOKENS holds each record's `input_ids` and `labels`. This is its best setting on a CPU: no recomputation, and
one record at a time. It writes OUT/run.json.
"""

import json
import os
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path

from trl_peer import CLIP, LR


def main(
    model: str, data: str, precision: str, out: str, steps: int, batch: int, rank: int, nf4: int
) -> None:
    # Without the second, it ignores load_in_4bit for a model that fits.
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_CPU_LOAD_IN_4BIT=str(nf4))
    os.chdir(out)  # It writes its generated code into the working folder.
    from unsloth import FastLanguageModel  # isort: skip

    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends, records = [time.perf_counter()], json.loads(Path(data).read_text())

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    subject, tokenizer = FastLanguageModel.from_pretrained(
        model,
        max_seq_length=8192,
        dtype=torch.bfloat16 if precision == "bf16" else torch.float32,
        load_in_4bit=bool(nf4),
        full_finetuning=not rank,
        use_gradient_checkpointing=False,
    )
    if rank:
        subject = FastLanguageModel.get_peft_model(
            subject, r=rank, lora_alpha=2 * rank, use_gradient_checkpointing=False
        )
    config = SFTConfig(
        out,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=batch,
        gradient_checkpointing=False,
        max_steps=steps,
        max_length=8192,
        learning_rate=LR,
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        max_grad_norm=CLIP,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        bf16=precision == "bf16",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = SFTTrainer(
        model=subject,
        args=config,
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    lengths = [len(row["input_ids"]) for row in trainer.train_dataset]
    trainer.train()
    lines = [line for line in trainer.state.log_history if "loss" in line]
    if not all(line["grad_norm"] > 0 for line in lines):
        sys.exit("void: a gradient norm is zero")
    run = {
        "losses": [line["loss"] for line in lines],
        "tokens": [sum(lengths[at : at + batch]) for at in range(0, len(lengths), batch)],
        "seconds": [end - start for start, end in pairwise(ends)],
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    Path("run.json").write_text(json.dumps(run))


if __name__ == "__main__":
    main(*sys.argv[1:5], *map(int, sys.argv[5:]))
