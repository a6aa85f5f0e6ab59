"""`export`: write a run's checkpoint as a Hugging Face folder."""

import argparse
from pathlib import Path

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, count
from hp_trainer.runtime.console import say


def add_arguments(parser: Parser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("settings", nargs="*", default=[])
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--step", type=count)


def run(app: App, options: argparse.Namespace) -> int:
    from hp_trainer.inference.export import export_run

    to = options.to.expanduser()
    say(f"Step {export_run(options.dir, to, options.settings, app.schema, options.step)} is in {to}.")
    return 0
