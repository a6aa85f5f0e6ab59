"""One Unsloth run, in its own environment: unsloth_peer.py MODEL TOKENS PRECISION STEPS BATCH RANK 4BIT OUT.

TOKENS holds each record's `input_ids` and `labels`. This is its best setting on a CPU: no recomputation, and
one record at a time. It writes OUT/run.json.
"""

import json
import os
import sys
from pathlib import Path

from trl_peer import CLIP, LR, Clock, configured, logged, step_tokens


def main(
    model: str, data: str, precision: str, steps: int, batch: int, rank: int, nf4: int, out: str
) -> None:
    # Without the second, it ignores load_in_4bit for a model that fits.
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_CPU_LOAD_IN_4BIT=str(nf4))
    os.chdir(out)  # It writes its generated code into the working folder.
    from unsloth import FastLanguageModel  # isort: skip

    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    clock, records = Clock(), json.loads(Path(data).read_text())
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
    config = configured(
        SFTConfig,
        out,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=batch,
        gradient_checkpointing=False,
        max_steps=steps,
        max_length=8192,
        learning_rate=LR,
        warmup_steps=0,
        weight_decay=0.0,
        max_grad_norm=CLIP,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        bf16=precision == "bf16",
        use_cpu=True,
    )
    trainer = SFTTrainer(
        model=subject,
        args=config,
        train_dataset=Dataset.from_list(records),
        processing_class=tokenizer,
        callbacks=[clock.callback()],
    )
    tokens = step_tokens(trainer.train_dataset, batch)
    trainer.train()
    if not all(norm > 0 for norm in logged(trainer, "grad_norm")):
        sys.exit("void: a gradient norm is zero")
    clock.write_run(".", logged(trainer), tokens)


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:-1]), sys.argv[-1])
