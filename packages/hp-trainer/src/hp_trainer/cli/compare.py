"""`compare`: score finished runs on the same held-out records, and name the winner."""

import argparse
import json
import os
from pathlib import Path

from hp_base import InputError
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_json_flag
from hp_trainer.cli.starting import starting_to_generate

USAGE = "DIR DIR... [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "runs/a runs/b --data test.csv"


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="DIR KEY=VALUE", help="runs or models, and keys as for eval"
    )
    parser.add_argument("--data", metavar="SOURCE", help="score these records, and not the held-out ones")
    parser.add_argument("--to", type=Path, metavar="FILE", help="the report [compare.html in the first run]")
    add_json_flag(parser)


def run(app: App, options: argparse.Namespace) -> int:
    names = [word for word in options.words if "=" not in word or os.path.lexists(word)]
    if len({os.path.realpath(name) for name in names}) < max(len(names), 2):
        raise InputError("compare takes two or more different runs.\nName each once.")
    with starting_to_generate(aside=options.json):
        from hp_trainer.comparison.compare import compare

    settings, data = [word for word in options.words if word not in names], options.data and [options.data]
    found = compare(app, names, settings, data or None, options.to, as_json=options.json)
    if options.json:
        print(json.dumps(found))
    return 0
