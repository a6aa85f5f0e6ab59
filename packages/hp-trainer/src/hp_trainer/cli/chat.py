"""`chat`: try a trained model on a prompt, in a conversation, or on a file's records."""

import argparse
from pathlib import Path

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, count
from hp_trainer.errors import InputError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument("settings", nargs="*", default=[])
    parser.add_argument("--prompt")
    parser.add_argument("--image", action="append", default=[])
    parser.add_argument("--data")
    parser.add_argument("--to", type=Path)
    parser.add_argument("--max-new-tokens", type=count, default=512)


def run(app: App, options: argparse.Namespace) -> int:
    if (options.data is None) != (options.to is None) or (options.data and options.prompt is not None):
        raise InputError("chat takes --prompt, or --data with --to, or neither.\nGive one of these.")
    from hp_trainer.inference.chat import chat

    asked = (options.prompt, options.image, options.data, options.to)
    limit = f"generation.max_new_tokens={options.max_new_tokens}"
    chat(app, options.dir, *asked, [limit, *options.settings])
    return 0
