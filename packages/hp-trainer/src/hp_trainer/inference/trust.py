"""What `eval` and `compare` run. A run may be somebody else's, so only the command line can name code."""

from collections.abc import Mapping, Sequence
from typing import Any

from hp_base import note
from hp_eval import Player, PromptFormat
from hp_sampling import BUILT_IN
from hp_trainer.app import App
from hp_trainer.config.objects import entries_of
from hp_trainer.config.reading import as_argument
from hp_trainer.evaluation.scorers import JUDGE, is_model
from hp_trainer.inference.target import Target

Given = Mapping[str, Sequence[Any]]  # by key, the entries of a call from Python


def trusted_metrics(target: Target, given: Given) -> list[Any]:
    """Return the scoring functions: those asked for, or else the harmless ones that the run was made with."""
    config, key = target.config, "eval.metrics"
    names = list(given.get(key, config.eval.metrics))
    for own, saved in entries_of(config.flat(), config.function_keys).items():
        if not names and own not in config.player_keys:
            key, names = own, list(given.get(own, [name for name in saved if not name.startswith("<")]))
    if key not in target.asked:
        if (harmless := [name for name in names if name in BUILT_IN or is_model(name)]) != names:
            fix = as_argument("eval.metrics", names)
            note(f"a saved config's code is not run unasked; to run it, add {fix}")
        names = harmless
        if JUDGE not in names and {"judge.model", "judge.endpoint"} & target.asked:
            names.append(JUDGE)
    if JUDGE in names and config.judge.endpoint and "judge.endpoint" not in target.asked:
        fix = as_argument("judge.endpoint", config.judge.endpoint)
        note(f"nothing is sent to a saved config's judge unasked; to ask it, add {fix}")
        return [name for name in names if name != JUDGE]
    return names


def trusted_player(target: Target, app: App, given: Given, prompt_format: PromptFormat) -> Player | None:
    """Return what plays episodes with the tools, the environment or the agent that were asked for."""
    config = target.config
    entries = entries_of(config.flat(), config.player_keys)
    if unasked := lacking_player_keys(target):
        fix = " ".join(as_argument(key, config.flat()[key]) for key in unasked)
        note(f"a saved config's code is not run unasked; to play the run's own episodes, add {fix}")
    asked = {key: given.get(key, own) for key, own in entries.items() if key in target.asked}
    return app.algorithm(config).player(asked, prompt_format) if asked and app.algorithm else None


def lacking_player_keys(target: Target) -> list[str]:
    values = target.config.flat()
    return [key for key in target.config.player_keys if values[key] and key not in target.asked]
