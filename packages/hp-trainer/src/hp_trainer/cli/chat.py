"""`chat`: try a trained model on a prompt, in a conversation, or on a file's records."""

import argparse
from pathlib import Path

from hp_base import InputError
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_folder_arguments, count
from hp_trainer.cli.starting import starting_to_generate

USAGE = "DIR [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "runs/a --prompt 'When do you open?'"


def add_arguments(parser: Parser) -> None:
    add_folder_arguments(parser, "a run, a model or an adapter", "generation.temperature=0.7")
    parser.add_argument("--prompt", metavar="TEXT", help="answer this; without it, hold a conversation")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="for a vision-language model"
    )
    parser.add_argument("--tools", metavar="FILE", help="JSON schemas, or Python functions to run")
    parser.add_argument("--data", metavar="SOURCE", help="answer each record's last turn")
    parser.add_argument("--to", type=Path, metavar="FILE", help="where those answers go, as JSON Lines")
    parser.add_argument("--max-new-tokens", type=count, metavar="N", help="sets generation.max_new_tokens")


def run(app: App, options: argparse.Namespace) -> int:
    if (options.data is None) != (options.to is None) or (options.data and options.prompt is not None):
        raise InputError("chat takes --prompt, or --data with --to, or neither.\nGive one of these.")
    if options.tools and options.data:
        raise InputError("--tools does not go with --data.\nGive the records a column `tools`.")
    with starting_to_generate(aside=True):
        from hp_trainer.inference.chat import chat

    asked = (options.prompt, options.image, options.data, options.to)
    limit = [f"generation.max_new_tokens={options.max_new_tokens}"] if options.max_new_tokens else []
    chat(app, options.dir, *asked, [*limit, *options.settings], options.tools)
    return 0
