"""DPO: the chosen answer is to gain on the reference more than the rejected one."""

from torch import Tensor

from hp_losses import dpo_loss
from hp_post_train.algorithms.answers import Answers
from hp_post_train.algorithms.pairwise import Pairwise


class DPO(Pairwise):
    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        smoothing = self.keys.label_smoothing
        return dpo_loss(chosen.log_ratio, rejected.log_ratio, beta=self.beta, label_smoothing=smoothing)
