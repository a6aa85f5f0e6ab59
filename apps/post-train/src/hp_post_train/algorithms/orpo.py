"""ORPO: fine-tuning on the chosen answer, with a term for its odds against the rejected one."""

from torch import Tensor

from hp_losses import orpo_loss
from hp_post_train.algorithms.answers import Answers
from hp_post_train.algorithms.pairwise import Pairwise


class ORPO(Pairwise):
    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return orpo_loss(chosen.mean_logprob, rejected.mean_logprob, beta=self.beta)
