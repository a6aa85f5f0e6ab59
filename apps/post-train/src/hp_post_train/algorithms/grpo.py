"""GRPO: each completion is made likelier by how far its reward exceeds those of the others in its group."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hp_data import Dataset, Sample
from hp_eval import Episode, PromptFormat
from hp_losses import group_advantages, kl_estimate, policy_loss, sampler_correction
from hp_post_train.algorithms.answers import (
    Records,
    as_sample,
    beside,
    complete,
    flat,
    made_up_episodes,
    segments_of,
    temperature_of,
)
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes import player_of
from hp_post_train.episodes.player import StagePlayer
from hp_post_train.rewards import Rewards, Scores
from hp_post_train.rollout_metrics import groups_of, scored_of, step_metrics
from hp_post_train.rollouts import BEGINNING, FILE, Rollout, RolloutLog
from hp_sampling import Completion, Logged, Prompt, Request, total_reward
from hp_trainer import Algorithm, GroupLoss, Needs, RunCallback, RunContext, StepOutput, Trainer


@dataclass
class _Experience:
    """The segments of a step's completions that have a loss. Each list has an entry for each."""

    samples: Sequence[Sample]
    owners: list[int]  # the completion that it belongs to
    advantages: list[float]
    scales: list[float]  # on the sum of its tokens' losses
    reference: list[Tensor] | None
    served: list[Tensor] | None  # the log-probabilities of a server that drew the tokens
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
            turns=self.keys.max_turns if self.keys.has_episodes else None,
            rules="rewards",
        )

    def start(self, run: RunContext) -> None:
        self._mesh = run.mesh
        if not run.is_trial:
            player = self.player(run.functions, run.prompt_format)
            self._rewards = Rewards(self.config, run, player)
            self.scorer = self._rewards.scorer
            self.identity = self._rewards.identity | ({"player": player.identity} if player else {})

    def player(
        self, functions: Mapping[str, Sequence[Any]], prompt_format: PromptFormat
    ) -> StagePlayer | None:
        return player_of(self.config, functions, prompt_format)

    def review(self, dataset: Dataset) -> list[str]:
        return self._rewards.cautions() if self._rewards else []

    def callbacks(self, folder: Path) -> list[RunCallback]:
        self._log = RolloutLog(self.config, folder, self._mesh)
        return [self._log]

    def step(self, trainer: Trainer, records: Records) -> StepOutput:
        prompts = [prompt for prompt in flat(records) for _ in range(self.keys.group_size)]
        completions = self._sample(trainer, flat(records))
        scores, logged = (self._rewards or _made_up_scores)([one.record for one in prompts], completions)
        rollouts = self._rollouts(prompts, completions, scores, logged)
        if self._log:
            self._log.rollouts = rollouts
        learned = [at for at, rollout in enumerate(rollouts) if self._has_loss(rollout)]
        self._experience = self._gather(trainer, prompts, completions, rollouts, learned)
        output = self._learn(trainer)
        sampled = _sampled(completions, learned)
        gap = (torch.cat(old) - sampled).abs().mean().item() if (old := self._experience.old) else 0.0
        metrics = step_metrics(rollouts, completions, self.keys.group_size) | {"sampler_logprob_gap": gap}
        users = {name: fmean(values) for name, values in logged.metrics.items()}
        return StepOutput(output.loss, {**users, **output.metrics, **metrics})

    def further_updates(self, trainer: Trainer) -> Iterator[StepOutput]:
        return (self._learn(trainer) for _ in range(self.keys.updates_per_step - 1))

    def headline(self, history: Mapping[str, tuple[float, float]]) -> list[str]:
        # A policy's loss says little.
        return self.changes(history, {"training/reward": "reward", "eval/reward": "eval reward"})

    def _sample(self, trainer: Trainer, prompts: list[Sample]) -> Sequence[Completion]:
        size, keys = self.keys.group_size, self.config.generation
        if self._rewards and (player := self._rewards.scorer.player):
            options = (keys.max_new_tokens, self.temperature, keys.top_p, self.config.training.seed)
            questions = self._rewards.questions([one.record for one in prompts])
            return flat(trainer.play(player, questions, Request(Prompt(()), size, *options)))
        completions = complete(trainer, prompts, self.config, size)
        if not self.keys.has_episodes:
            return completions
        each = [prompt for prompt in prompts for _ in range(size)]
        return made_up_episodes(trainer, each, completions, self.config)

    def _rollouts(
        self, prompts: list[Sample], completions: Sequence[Completion], scores: Scores, logged: Logged
    ) -> list[Rollout]:
        weights = self.scorer.weights.values() if self.scorer else [1.0]
        each = [dict(zip(scores, own, strict=True)) for own in zip(*scores.values(), strict=True)]
        rewards = [total_reward(own.values(), weights) for own in each]
        advantages = [
            one for group in groups_of(rewards, self.keys.group_size) for one in self._advantages(group)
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
                _further(
                    one, {name: values[at] for name, values in logged.columns.items() if at < len(values)}
                ),
            )
            for at, (prompt, one, own, reward, advantage) in enumerate(
                zip(prompts, completions, each, rewards, advantages, strict=True)
            )
        ]

    def _advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """Compare one group's scored completions with each other. The unscored ones get 0."""
        if len(scored := scored_of(rewards)) < 2:
            return [0.0] * len(rewards)
        group = torch.tensor([scored], dtype=torch.float64)
        found = iter(group_advantages(group, scaled=self.keys.loss != "dr_grpo")[0].tolist())
        return [0.0 if reward is None else next(found) for reward in rewards]

    def _has_loss(self, rollout: Rollout) -> bool:
        masked = self.keys.mask_truncated and rollout.finish_reason == "length"
        return bool(rollout.completion_ids and (rollout.advantage or self.keys.beta)) and not masked

    def _gather(
        self,
        trainer: Trainer,
        prompts: list[Sample],
        completions: Sequence[Completion],
        rollouts: list[Rollout],
        learned: list[int],
    ) -> _Experience:
        """The divisors count every completion of the step, also those without a loss."""
        lengths = np.array([len(rollout.completion_ids) for rollout in rollouts])
        divisors = {
            "dapo": np.full_like(lengths, lengths.sum()),
            "dr_grpo": np.full_like(lengths, len(rollouts) * self.config.generation.max_new_tokens),
            "gspo": len(rollouts) * lengths,
        }[self.keys.loss]
        segments = [(at, segment) for at in learned for segment in segments_of(prompts[at], completions[at])]
        samples: Sequence[Sample] = [as_sample(prompts[at], segment) for at, segment in segments]
        samples = samples and trainer.pack(samples)
        with_kl = self.keys.beta and samples
        reference = (
            trainer.logprobs(samples, reference=True, temperature=self.temperature) if with_kl else None
        )
        owners = [at for at, _ in segments]
        advantages = [rollouts[at].advantage for at in owners]
        served = None
        if self.config.generation.endpoint and segments:
            served = list(_sampled(completions, learned).split([sum(one.sampled) for _, one in segments]))
        return _Experience(samples, owners, advantages, (1 / divisors[owners]).tolist(), reference, served)

    def _learn(self, trainer: Trainer) -> StepOutput:
        """Leave the gradient of one update."""
        keys, batch, seen = self.keys, self._experience, dict[int, Tensor]()
        if not batch.samples:
            trainer.add_zero_gradient()
            return StepOutput(0.0)

        is_linear = not (batch.old or keys.beta or batch.served)
        # Past its linear start, GSPO's ratio ties all of an episode's segments together.
        are_tied = keys.loss == "gspo" and not is_linear and len(set(batch.owners)) < len(batch.owners)

        def loss(logprobs: list[Tensor], indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
            total, estimates = logprobs[0].new_zeros(()), []
            seen.update(zip(indices, map(Tensor.detach, logprobs), strict=True))
            others = (
                _beside_each(logprobs, each, indices) for each in (batch.old, batch.reference, batch.served)
            )
            rows = zip(indices, logprobs, *others, strict=True)
            for _, together in groupby(rows, lambda row: batch.owners[row[0]] if are_tied else row[0]):
                (at, *_), *parts = zip(*together, strict=True)
                own, old, reference, served = (
                    part[0] if len(part) == 1 or part[0] is None else torch.cat(part) for part in parts
                )
                old = own.detach() if old is None else old
                losses = policy_loss(
                    own,
                    old,
                    batch.advantages[at],
                    epsilon=keys.clipping[0],
                    epsilon_high=keys.clipping[1],
                    beta=keys.beta,
                    reference_logprobs=reference,
                    sequence_level=keys.loss == "gspo",
                )
                losses = losses if served is None else losses * sampler_correction(old, served)
                total = total + batch.scales[at] * losses.sum()
                estimates += [] if reference is None else [kl_estimate(own, reference)]
            return total, {"kl": torch.cat(estimates).mean()} if estimates else {}

        summed = GroupLoss(loss, constant_gradient=is_linear, on_device=True)
        output = trainer.forward_backward(
            batch.samples, summed.__call__ if are_tied else summed, self.temperature
        )
        batch.old = batch.old or [seen[at] for at in range(len(batch.samples))]
        return output


def _sampled(completions: Sequence[Completion], learned: list[int]) -> Tensor:
    return torch.tensor([value for at in learned for value in completions[at].sampled_logprobs])


def _beside_each(
    logprobs: list[Tensor], each: list[Tensor] | None, indices: list[int]
) -> Sequence[Tensor | None]:
    if not each:
        return [None] * len(indices)
    joined = beside(logprobs, torch.cat([each[at] for at in indices]))
    return torch.split(joined, [len(own) for own in logprobs])


def _further(completion: Completion, extra: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"extra": extra} if extra else {}
    if isinstance(completion, Episode):
        found["messages"] = [*completion.prompt, *completion.turns]
        found["segments"] = [
            {"token_ids": one.token_ids, "sampled": one.sampled} for one in completion.segments
        ]
    # Tools' arguments and logged values may be of any type.
    return dict(json.loads(json.dumps(found, default=str)))


def _made_up_scores(records: Sequence[int], completions: Sequence[Completion]) -> tuple[Scores, Logged]:
    """Real rewards may all be equal, which would leave a trial no gradient to compare."""
    return {"made up": [float(index % 3) for index in range(len(completions))]}, Logged()
