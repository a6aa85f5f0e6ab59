"""Fine-tune a Hugging Face language model as one captured graph."""

import sys
from pathlib import Path
from typing import Any

import hp_trainer
from hp_graph_train.config import GraphConfig
from hp_graph_train.dates import quickstart_files

__all__ = ["APP", "main"]


def _engine(*arguments: Any) -> Any:
    # It is imported here, so that --help needs no torch.
    from hp_graph_train.engine import GraphEngine

    return GraphEngine(*arguments)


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
    sys.exit(hp_trainer.main(APP))
