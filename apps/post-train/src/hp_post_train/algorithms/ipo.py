"""IPO: the gain of the chosen answer over the rejected one, for each token, is drawn to a fixed size."""

from torch import Tensor

from hp_losses import ipo_loss
from hp_post_train.algorithms.answers import Answers
from hp_post_train.algorithms.pairwise import Pairwise


class IPO(Pairwise):
    def loss(self, chosen: Answers, rejected: Answers) -> Tensor:
        return ipo_loss(
            chosen.log_ratio / chosen.tokens, rejected.log_ratio / rejected.tokens, beta=self.beta
        )
