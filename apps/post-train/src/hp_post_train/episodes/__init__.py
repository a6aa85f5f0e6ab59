"""Answers of several turns: with tools and an environment, or by the user's own agent."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from hp_base import InputError
from hp_eval import PromptFormat
from hp_post_train.config import PostTrainConfig
from hp_post_train.episodes.player import StagePlayer
from hp_post_train.episodes.tools import ToolPlayer


def player_of(
    config: PostTrainConfig, functions: Mapping[str, Sequence[Any]], prompt_format: PromptFormat
) -> StagePlayer | None:
    """Load the entries of the keys that play episodes, or return None if there are none."""
    tools, environments, agents = (functions.get(key, ()) for key in config.player_keys)
    if not agents:
        return ToolPlayer(config, prompt_format, tools, environments) if tools or environments else None
    if not all(map(find_spec, ("starlette", "uvicorn"))):
        raise InputError(
            "grpo.agent needs Starlette and Uvicorn.\n"
            "Install the app's extra serve, or run: pip install starlette uvicorn"
        )
    from hp_post_train.episodes.agent import AgentPlayer

    return AgentPlayer(config, prompt_format, agents[0])
