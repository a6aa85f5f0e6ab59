"""The metrics of a step's rollouts."""

from collections.abc import Sequence
from statistics import fmean, stdev

from hp_eval import Episode
from hp_post_train.rollouts import Rollout
from hp_sampling import Completion


def step_metrics(rollouts: list[Rollout], completions: Sequence[Completion], size: int) -> dict[str, float]:
    rewards = [rollout.reward for rollout in rollouts]
    by_name = {name: [rollout.rewards[name] for rollout in rollouts] for name in rollouts[0].rewards}
    means = {"reward": rewards} | {f"reward/{name}": scores for name, scores in by_name.items()}
    counts = [one.counts for one in completions if isinstance(one, Episode)]
    return {
        **{name: fmean(one[name] for one in counts) for name in (counts[0] if counts else ())},
        **{name: fmean(scored) for name, scores in means.items() if (scored := scored_of(scores))},
        **{f"reward_std/{name}": fmean(_deviations(scores, size)) for name, scores in by_name.items()},
        "completion_length": fmean(len(one.token_ids) for one in completions),
        "entropy": fmean([value for one in completions for value in one.entropies] or [0]),
        "cut_off_completions": fmean(one.finish_reason == "length" for one in completions),
        "unscored_completions": fmean(reward is None for reward in rewards),
        **{
            f"unscored/{name}": scores.count(None) / len(scores)
            for name, scores in by_name.items()
            if None in scores
        },
        "equal_reward_groups": fmean(deviation == 0 for deviation in _deviations(rewards, size)),
    }


def _deviations(scores: Sequence[float | None], size: int) -> list[float]:
    """Return each group's standard deviation, which is exactly 0 unless two of its scores differ."""
    return [stdev(scored) if len(scored) > 1 else 0.0 for scored in map(scored_of, groups_of(scores, size))]


def groups_of(scores: Sequence[float | None], size: int) -> list[Sequence[float | None]]:
    return [scores[at : at + size] for at in range(0, len(scores), size)]


def scored_of(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]
