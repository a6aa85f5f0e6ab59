"""`eval`: score generated answers."""

import argparse

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser
from hp_trainer.errors import InputError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument("settings", nargs="*", default=[])
    for flag in ("--data", "--endpoint", "--endpoint-model"):
        parser.add_argument(flag)
    for flag in ("--no-base", "--json"):
        parser.add_argument(flag, action="store_true")


def run(app: App, options: argparse.Namespace) -> int:
    if options.endpoint_model and not options.endpoint:
        raise InputError("--endpoint-model names a server's model.\nAdd --endpoint URL.")
    from hp_trainer.inference.evaluate import Request, evaluate

    asked = (options.data, options.endpoint, options.endpoint_model, not options.no_base, options.json)
    evaluate(app, Request(options.dir, options.settings, *asked))
    return 0
