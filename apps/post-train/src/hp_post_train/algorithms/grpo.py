"""GRPO: each completion is made likelier by how far its reward exceeds those of the others in its group."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from hp_data import Dataset, Sample
from hp_losses import group_advantages, kl_estimate, policy_loss
from hp_post_train.algorithms.answers import Records, beside, complete, flat, temperature_of, with_answer
from hp_post_train.config import PostTrainConfig
from hp_post_train.rewards import Rewards, Scores
from hp_post_train.rollouts import BEGINNING, FILE, Rollout, RolloutLog
from hp_sampling import Completion, total_reward
from hp_trainer import Algorithm, GroupLoss, Needs, RunCallback, RunContext, StepOutput, Trainer


@dataclass
class _Experience:
    """The completions of a step that have a loss. Each list has an entry for each."""

    samples: Sequence[Sample]
    advantages: list[float]
    scales: list[float]  # on the sum of its tokens' losses
    reference: list[Tensor] | None
    old: list[Tensor] | None = None  # the log-probabilities at the step's start, once an update has seen them


class GRPO(Algorithm):
    """The step's first update needs no pass for the old log-probabilities, since they are its own."""

    config: PostTrainConfig
    logs = MappingProxyType({FILE: BEGINNING})

    def __init__(self, config: PostTrainConfig) -> None:
        super().__init__(config)
        self.keys, self.temperature = config.grpo, temperature_of(config)
        self._rewards: Rewards | None = None
        self._log: RolloutLog | None = None

    @property
    def needs(self) -> Needs:
        size, with_kl = self.keys.group_size, self.keys.beta > 0
        return Needs(
            learn_from="prompts",
            reference=with_kl,
            sampling="grpo.rewards",
            completions=size,
            rules="rewards",
        )

    def start(self, run: RunContext) -> None:
        self._mesh = run.mesh
        self._score: Callable[[Sequence[int], Sequence[Completion]], Scores] = self._made_up_scores
        if not run.is_trial:
            self._score = self._rewards = Rewards(self.config, run)
            self.scorer, self.identity = self._rewards.scorer, self._rewards.identity

    def review(self, dataset: Dataset) -> list[str]:
        return self._rewards.cautions() if self._rewards else []

    def callbacks(self, folder: Path) -> list[RunCallback]:
        self._log = RolloutLog(self.config, folder, self._mesh)
        return [self._log]

    def step(self, trainer: Trainer, records: Records) -> StepOutput:
        prompts = [prompt for prompt in flat(records) for _ in range(self.keys.group_size)]
        completions = complete(trainer, flat(records), self.config, self.keys.group_size)
        rollouts = self._rollouts(prompts, completions)
        if self._log:
            self._log.rollouts = rollouts
        learned = [at for at, rollout in enumerate(rollouts) if self._has_loss(rollout)]
        self._experience = self._gather(trainer, prompts, rollouts, learned)
        output = self._learn(trainer)
        sampled = torch.tensor([value for at in learned for value in completions[at].sampled_logprobs])
        gap = (torch.cat(old) - sampled).abs().mean().item() if (old := self._experience.old) else 0.0
        metrics = _metrics(rollouts, completions, self.keys.group_size) | {"sampler_logprob_gap": gap}
        return StepOutput(output.loss, {**output.metrics, **metrics})

    def further_updates(self, trainer: Trainer) -> Iterator[StepOutput]:
        return (self._learn(trainer) for _ in range(self.keys.updates_per_step - 1))

    def headline(self, history: Mapping[str, tuple[float, float]]) -> list[str]:
        # A policy's loss says little.
        return self.changes(history, {"training/reward": "reward", "eval/reward": "eval reward"})

    def _made_up_scores(self, records: Sequence[int], completions: Sequence[Completion]) -> Scores:
        """Real rewards may all be equal, which would leave a trial no gradient to compare."""
        scores: list[float | None] = [float(index % 3) for index in range(len(completions))]
        return {str(name): scores for name in range(len(self.keys.rewards))}

    def _rollouts(self, prompts: list[Sample], completions: list[Completion]) -> list[Rollout]:
        scores = self._score([prompt.record for prompt in prompts], completions)
        each = [dict(zip(scores, own, strict=True)) for own in zip(*scores.values(), strict=True)]
        rewards = [total_reward(own.values(), self.keys.weights) for own in each]
        advantages = [
            one for group in _groups(rewards, self.keys.group_size) for one in self._advantages(group)
        ]
        return [
            Rollout(
                prompt.record,
                one.prompt_ids,
                one.token_ids,
                one.text,
                own,
                reward,
                advantage,
                one.finish_reason,
            )
            for prompt, one, own, reward, advantage in zip(
                prompts, completions, each, rewards, advantages, strict=True
            )
        ]

    def _advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """Compare one group's scored completions with each other. The unscored ones get 0."""
        if len(scored := _scored(rewards)) < 2:
            return [0.0] * len(rewards)
        group = torch.tensor([scored], dtype=torch.float64)
        found = iter(group_advantages(group, scaled=self.keys.loss != "dr_grpo")[0].tolist())
        return [0.0 if reward is None else next(found) for reward in rewards]

    def _has_loss(self, rollout: Rollout) -> bool:
        masked = self.keys.mask_truncated and rollout.finish_reason == "length"
        return bool(rollout.advantage or self.keys.beta) and not masked

    def _gather(
        self, trainer: Trainer, prompts: list[Sample], rollouts: list[Rollout], learned: list[int]
    ) -> _Experience:
        """The divisors count every completion of the step, also those without a loss."""
        lengths = np.array([len(rollout.completion_ids) for rollout in rollouts])
        divisors = {
            "dapo": np.full_like(lengths, lengths.sum()),
            "dr_grpo": np.full_like(lengths, len(rollouts) * self.config.generation.max_new_tokens),
            "gspo": len(rollouts) * lengths,
        }[self.keys.loss]
        samples: Sequence[Sample] = [
            with_answer(
                prompts[at], len(prompts[at]), np.array(rollouts[at].completion_ids), np.ones(lengths[at])
            )
            for at in learned
        ]
        samples = samples and trainer.pack(samples)
        with_kl = self.keys.beta and samples
        reference = (
            trainer.logprobs(samples, reference=True, temperature=self.temperature) if with_kl else None
        )
        advantages = [rollouts[at].advantage for at in learned]
        return _Experience(samples, advantages, (1 / divisors[learned]).tolist(), reference)

    def _learn(self, trainer: Trainer) -> StepOutput:
        """Leave the gradient of one update."""
        keys, batch, seen = self.keys, self._experience, dict[int, Tensor]()
        if not batch.samples:
            trainer.add_zero_gradient()
            return StepOutput(0.0)

        def loss(logprobs: list[Tensor], indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            total, estimates = logprobs[0].new_zeros(()), []
            olds, references = (
                _beside_each(logprobs, each, indices) for each in (batch.old, batch.reference)
            )
            for own, at, old, reference in zip(logprobs, indices, olds, references, strict=True):
                seen[at] = own.detach()
                losses = policy_loss(
                    own,
                    seen[at] if old is None else old,
                    batch.advantages[at],
                    epsilon=keys.clipping[0],
                    epsilon_high=keys.clipping[1],
                    beta=keys.beta,
                    reference_logprobs=reference,
                    sequence_level=keys.loss == "gspo",
                )
                total = total + batch.scales[at] * losses.sum()
                estimates += [] if reference is None else [kl_estimate(own, reference)]
            return total, {"kl": torch.cat(estimates).mean()} if estimates else {}

        whole = GroupLoss(loss, constant_gradient=not (batch.old or keys.beta), on_device=True)
        output = trainer.forward_backward(batch.samples, whole, self.temperature)
        batch.old = batch.old or [seen[at] for at in range(len(batch.samples))]
        return output


def _beside_each(
    logprobs: list[Tensor], each: list[Tensor] | None, indices: list[int]
) -> Sequence[Tensor | None]:
    if not each:
        return [None] * len(indices)
    joined = beside(logprobs, torch.cat([each[at] for at in indices]))
    return torch.split(joined, [len(own) for own in logprobs])


def _metrics(rollouts: list[Rollout], completions: list[Completion], size: int) -> dict[str, float]:
    rewards = [rollout.reward for rollout in rollouts]
    by_name = {name: [rollout.rewards[name] for rollout in rollouts] for name in rollouts[0].rewards}
    means = {"reward": rewards} | {f"reward/{name}": scores for name, scores in by_name.items()}
    return {
        **{name: fmean(scored) for name, scores in means.items() if (scored := _scored(scores))},
        **{f"reward_std/{name}": fmean(_deviations(scores, size)) for name, scores in by_name.items()},
        "completion_length": fmean(len(one.token_ids) for one in completions),
        "entropy": fmean(value for one in completions for value in one.entropies),
        "cut_off_completions": fmean(one.finish_reason == "length" for one in completions),
        "unscored_completions": fmean(reward is None for reward in rewards),
        "equal_reward_groups": fmean(deviation == 0 for deviation in _deviations(rewards, size)),
    }


def _deviations(scores: Sequence[float | None], size: int) -> list[float]:
    """Return each group's standard deviation, which is exactly 0 unless two of its scores differ."""
    return [stdev(scored) if len(scored) > 1 else 0.0 for scored in map(_scored, _groups(scores, size))]


def _groups(scores: Sequence[float | None], size: int) -> list[Sequence[float | None]]:
    return [scores[at : at + size] for at in range(0, len(scores), size)]


def _scored(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]
