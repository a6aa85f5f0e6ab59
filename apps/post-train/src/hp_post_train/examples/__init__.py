"""The configs that `--example` runs, and the model-written sentences that their data is made of."""

from pathlib import Path

from hp_post_train.examples.colors import color_files
from hp_post_train.examples.orders import order_files
from hp_post_train.examples.questions import question_files
from hp_post_train.examples.rooms import room_files
from hp_post_train.examples.tickets import ticket_files
from hp_trainer import Example

_HERE = Path(__file__).parent

EXAMPLES = {
    "dpo": Example(
        _HERE / "dpo.yaml", prompt="The courier left my box at the wrong house.", make_data=ticket_files
    ),
    "distill": Example(_HERE / "distill.yaml", prompt="What is 37 + 25?", make_data=question_files),
    "grpo": Example(
        _HERE / "grpo.yaml",
        prompt="Ingrid asked for a slice of cake at noon. Who asked for it?",
        make_data=order_files,
    ),
    "agent": Example(_HERE / "agent.yaml", make_data=room_files),
    "vision-grpo": Example(_HERE / "vision-grpo.yaml", make_data=color_files),
}
