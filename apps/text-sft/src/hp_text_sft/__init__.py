"""Fine-tune a Hugging Face language model with one command."""

import sys
from pathlib import Path

import hp_trainer

__all__ = ["APP", "main"]

APP = hp_trainer.App(
    name="hp-text-sft",
    module="hp_text_sft",
    description="Fine-tune a Hugging Face language model on your own file.",
    examples={
        "quickstart": hp_trainer.Example(
            Path(__file__).parent / "examples" / "quickstart" / "config.yaml",
            prompt="Could I get two large mochas with oat milk? It's for Ingrid.",
        )
    },
    commands={"doctor": "hp_text_sft.doctor"},
)


def main() -> None:
    sys.exit(hp_trainer.main(APP))
