"""`eval`: score generated answers."""

import argparse
import json

from hp_base import InputError
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_folder_arguments, add_json_flag
from hp_trainer.cli.starting import starting_to_generate

USAGE = "DIR [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "runs/a --data test.csv eval.metrics=exact_match"


def add_arguments(parser: Parser) -> None:
    add_folder_arguments(parser, "a run, a model or an adapter", "eval.max_records=100")
    parser.add_argument("--data", metavar="SOURCE", help="score these records, and not the held-out ones")
    parser.add_argument(
        "--no-base", action="store_true", help="do not score the model that the run began with"
    )
    parser.add_argument("--endpoint", metavar="URL", help="ask a server with OpenAI's chat API instead")
    parser.add_argument("--endpoint-model", metavar="NAME", help="one of that server's models")
    add_json_flag(parser)


def run(app: App, options: argparse.Namespace) -> int:
    if options.endpoint_model and not options.endpoint:
        raise InputError("--endpoint-model names a server's model.\nAdd --endpoint URL.")
    with starting_to_generate(aside=options.json):
        from hp_trainer.inference.evaluate import EvalOptions, evaluate

    data = [options.data] if options.data else None
    asked = (data, options.endpoint, options.endpoint_model, not options.no_base, options.json)
    found = evaluate(app, EvalOptions(options.dir, options.settings, *asked))
    if options.json:
        print(json.dumps(found))
    return 0
