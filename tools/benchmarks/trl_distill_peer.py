"""One run of TRL's GKD by the forward KL: trl_distill_peer.py MODEL TOKENS SETTING PRECISION OUT.

TOKENS holds hp's samples. It writes OUT/run.json.
"""

import json
import sys
from pathlib import Path

from trl_dpo_peer import BATCH, LR, USUAL, micro_batches
from trl_peer import Clock, configured, logged, step_tokens, with_labels

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main(model: str, tokens: str, setting: str, precision: str, out: str) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    rows, clock = list(map(with_labels, json.loads(Path(tokens).read_text()))), Clock()
    own = {"learning_rate": LR, "bf16": precision == "bf16", "lmbda": 0.0, "beta": 0.0, "temperature": 1.0}
    own |= {"teacher_model_init_kwargs": {"dtype": "bfloat16" if precision == "bf16" else "float32"}}
    config = configured(GKDConfig, out, **USUAL | own | micro_batches(BATCH if setting == "batched" else 1))
    tokenizer = AutoTokenizer.from_pretrained(model)
    trainer = GKDTrainer(
        model,
        TEACHER,
        config,
        DataCollatorForSeq2Seq(tokenizer),
        Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[clock.callback()],
    )
    trainer.train()
    clock.write_run(out, logged(trainer), step_tokens(rows, BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
