"""One run with TRL's defaults, on hp's tokens: trl_defaults_peer.py MODEL SAMPLES METHOD OUT."""

import json
import sys
from pathlib import Path

from trl_dpo_peer import as_pair


def main(model: str, file: str, method: str, out: str) -> None:
    import torch
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: object, **__: object) -> Dataset:
            return dataset

    samples = json.loads(Path(file).read_text())
    # None of these changes what is learned.
    keys = {"save_strategy": "no", "report_to": "none", "gradient_checkpointing": False}
    keys |= {
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": "float32", "use_kernels": False},
    }
    if method == "dpo":
        pairs = Dataset.from_list(list(map(as_pair, samples[::2], samples[1::2])))
        trainer = OnTokens(model, args=DPOConfig(out, **keys), train_dataset=pairs)
    else:
        rows = [
            {"input_ids": one["input_ids"], "completion_mask": list(map(int, one["weights"]))}
            for one in samples
        ]
        config = SFTConfig(out, completion_only_loss=True, **keys)
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    trainer.save_model(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
