"""Preference tuning, distillation and reinforcement learning of a Hugging Face language model."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hp_trainer
from hp_post_train.config import PostTrainConfig
from hp_post_train.examples import EXAMPLES

__all__ = ["APP", "evaluate", "main", "predict", "train"]


def _algorithm(config: hp_trainer.Config) -> "hp_trainer.Algorithm":
    # It is imported here, so that --help needs no torch.
    from hp_post_train.algorithms import ALGORITHMS

    assert isinstance(config, PostTrainConfig)
    # A Trainer alone has no data to choose by, and needs only the models that the keys name.
    by_keys = "grpo" if config.grpo.is_set else "distill" if config.distill.teacher else "dpo"
    return ALGORITHMS[by_keys if config.method == "auto" else config.method](config)


def _media(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    try:
        from hp_data_vlm import Media, MediaConfig
    except ImportError as error:
        raise hp_trainer.InputError(
            f"images and video need hp-data-vlm ({error}).\nInstall hp-post-train[vision]."
        ) from None
    return Media(folder, MediaConfig(**settings), trust_remote_code=trust_remote_code)


APP = hp_trainer.App(
    name="hp-post-train",
    module="hp_post_train",
    description="Tune a language model on preferences (DPO, KTO and others), a teacher, or rewards (GRPO).",
    examples=EXAMPLES,
    algorithm=_algorithm,
    media=_media,
    media_on_demand=True,
    config=PostTrainConfig,
    starter=Path(__file__).with_name("starter.yaml"),
)


def train(config: Mapping[str, Any] | str | os.PathLike[str]) -> hp_trainer.Result:
    """Train, resume if `output_dir` holds this run, and export, as `hp_trainer.train` does.

    A reward, a tool, an environment or an agent may also be the function or the class itself.
    """
    return hp_trainer.train(config, app=APP)


def evaluate(dir: str | os.PathLike[str], data: Any = None, **keys: Any) -> dict[str, Any]:
    """Score a model as `hp_trainer.evaluate` does, by default with the rewards that its run names."""
    return hp_trainer.evaluate(dir, data, app=APP, **keys)


def predict(dir: str | os.PathLike[str], data: Any, **keys: Any) -> list[hp_trainer.Prediction]:
    """Answer each record as `hp_trainer.predict` does, reading it as the run's method did."""
    return hp_trainer.predict(dir, data, app=APP, **keys)


def main() -> None:
    sys.exit(hp_trainer.main(APP))
