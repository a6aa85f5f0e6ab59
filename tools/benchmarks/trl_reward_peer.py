"""One run of TRL's RewardTrainer: trl_reward_peer.py MODEL TOKENS SETTING PRECISION OUT. Writes OUT/run.json.

TOKENS holds hp's samples, each of which ends on a token that only stands for its score.
"""

import json
import sys
from pathlib import Path

from trl_dpo_peer import BATCH, SETTINGS, USUAL, micro_batches, on_tokens
from trl_peer import Clock, configured, logged, step_tokens

LR = 1e-4  # The head starts at zero, so at DPO's rate any two runs' losses would agree.


def main(model: str, tokens: str, setting: str, precision: str, out: str) -> None:
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    samples, clock = json.loads(Path(tokens).read_text()), Clock()
    ids = [sample["input_ids"][:-1] for sample in samples]
    pairs = Dataset.from_dict({"chosen_ids": ids[0::2], "rejected_ids": ids[1::2]})
    settings = USUAL | micro_batches(SETTINGS[setting]) | {"learning_rate": LR, "bf16": precision == "bf16"}
    config = configured(RewardConfig, out, **settings)
    trainer = on_tokens(RewardTrainer)(model, args=config, train_dataset=pairs, callbacks=[clock.callback()])
    trainer.model.score.weight.data.zero_()
    trainer.train()
    clock.write_run(out, logged(trainer), step_tokens(samples, 2 * BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
