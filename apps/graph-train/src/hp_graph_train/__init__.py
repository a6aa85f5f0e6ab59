"""Fine-tune a Hugging Face language model as one captured graph."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import hp_trainer
from hp_graph_train.config import GraphConfig
from hp_graph_train.dates import quickstart_files

__all__ = ["APP", "main"]


def _engine(*arguments: Any, stores: bool = False) -> Any:
    # It is imported here, so that --help needs no torch.
    from hp_graph_train.engine import GraphEngine

    return GraphEngine(*arguments, stores=stores)


def _limits() -> Any:
    from hp_graph_train.limits import LIMITS

    return LIMITS


APP = hp_trainer.App(
    name="hp-graph-train",
    module="hp_graph_train",
    description="Fine-tune a Hugging Face language model as one captured, compiled graph.",
    examples={
        "quickstart": hp_trainer.Example(
            Path(__file__).parent / "quickstart.yaml",
            prompt="It is due on 14 July 1989.",
            make_data=quickstart_files,
        )
    },
    engine=_engine,
    limits=_limits,
    config=GraphConfig,
)


def main() -> None:
    # A program of the user's could hook or patch the model, which a stored graph would miss.
    sys.exit(hp_trainer.main(replace(APP, engine=partial(_engine, stores=True))))
