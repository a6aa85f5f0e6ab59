"""Fine-tune a Hugging Face vision-language model with one command."""

import sys
from pathlib import Path
from typing import Any

import hp_trainer
from hp_vlm_sft.drawing import quickstart_files

__all__ = ["APP", "main"]


def _media(folder: Path, settings: dict[str, Any], trust_remote_code: bool) -> Any:
    # Here, so that --help needs no torch.
    from hp_data_vlm import Media, MediaConfig

    return Media(folder, MediaConfig(**settings), trust_remote_code=trust_remote_code)


APP = hp_trainer.App(
    name="hp-vlm-sft",
    module="hp_vlm_sft",
    description="Fine-tune a Hugging Face vision-language model on your own images and video.",
    examples={
        "quickstart": hp_trainer.Example(
            Path(__file__).parent / "examples" / "quickstart" / "config.yaml",
            prompt="What is this?",
            image="held_out.png",
            make_data=quickstart_files,
        )
    },
    media=_media,
)


def main() -> None:
    sys.exit(hp_trainer.main(APP))
