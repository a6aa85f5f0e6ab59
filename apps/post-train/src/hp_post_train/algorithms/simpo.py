"""SimPO: the chosen answer's mean log-probability is to win by a margin. There is no reference."""

from torch import Tensor

from hp_losses import simpo_loss
from hp_post_train.algorithms.answers import Answers
from hp_post_train.algorithms.pairwise import Pairwise


class SimPO(Pairwise):
    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return simpo_loss(chosen.mean_logprob, rejected.mean_logprob, beta=self.beta, margin=self.keys.margin)
