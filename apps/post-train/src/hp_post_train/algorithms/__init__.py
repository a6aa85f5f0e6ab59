"""The methods, by their names in the config."""

from collections.abc import Callable

from hp_post_train.algorithms.distill import Distill
from hp_post_train.algorithms.grpo import GRPO
from hp_post_train.algorithms.kto import KTO
from hp_post_train.algorithms.pairwise import DPO, IPO, ORPO, SimPO
from hp_post_train.algorithms.reward import Reward
from hp_post_train.config import PostTrainConfig
from hp_trainer import Algorithm

ALGORITHMS: dict[str, Callable[[PostTrainConfig], Algorithm]] = {
    "dpo": DPO,
    "ipo": IPO,
    "simpo": SimPO,
    "orpo": ORPO,
    "kto": KTO,
    "reward": Reward,
    "distill": Distill,
    "grpo": GRPO,
}
