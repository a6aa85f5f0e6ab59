"""`init`: print a short, commented config."""

import argparse

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, example_of


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--example")


def run(app: App, options: argparse.Namespace) -> int:
    if options.example:
        print(example_of(app, options.example).text(), end="")
    else:
        print(app.starter.read_text(encoding="utf-8").replace("{app}", app.name), end="")
    return 0
