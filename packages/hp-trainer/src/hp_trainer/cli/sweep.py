"""`sweep`: try several settings, stop the worse ones early, and keep the best model."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import accumulate
from typing import Any

from hp_base import InputError, without_secrets
from hp_trainer.app import App
from hp_trainer.cli import train
from hp_trainer.cli.arguments import Parser, add_json_flag, add_run_arguments, config_of, count
from hp_trainer.cli.starting import starting
from hp_trainer.config.reading import parse_override

USAGE = "[CONFIG.yaml] [--try KEY=V1,V2,...]... [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "--model MODEL --data train.jsonl --out runs/s --try optimizer.lr=1e-4,3e-4 --try lora.rank=0,16"


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    about = "a key's values; several give every combination [five rates around hp's own]"
    parser.add_argument("--try", dest="tried", action="append", default=[], metavar="KEY=V1,V2", help=about)
    parser.add_argument("--nproc", type=count, metavar="N", help="share N devices among the runs [all GPUs]")
    add_json_flag(parser)


def run(app: App, options: argparse.Namespace) -> int:
    config, tried = config_of(app, options, trusted=True), _tried(options.tried, app)
    if config.output_dir is None:
        raise InputError("output_dir is missing.\nGive --out, or set it in a config.")
    flags = {"--model": options.model, "--data": options.data, "--example": options.example}
    words = [*(f"{flag}={value}" for flag, value in flags.items() if value), *options.settings]
    with starting("PyTorch and the data", aside=options.json):
        from hp_trainer.comparison.sweep import Paused, sweep
        from hp_trainer.comparison.workers import Workers

    def train_here(arguments: Sequence[str]) -> int:
        train.add_arguments(parser := Parser())
        return train.run(app, parser.parse_intermixed_args(arguments))

    try:
        with redirect_stdout(sys.stderr if options.json else sys.stdout):
            standings, model = sweep(
                app, config, words, tried, Workers.of(app, train_here, config, options.nproc)
            )
    except Paused as paused:
        print("The sweep has stopped, and the same command goes on.", file=sys.stderr)
        return int(paused.args[0])
    further = f"The best model is in {model}. "
    found = standings.show(model.with_name("report.html"), as_json=options.json, further=further)
    if options.json:
        print(json.dumps(found))
    return 0


def _tried(arguments: Sequence[str], app: App) -> dict[str, list[Any]]:
    tried: dict[str, list[Any]] = {}
    for key, _, text in (argument.partition("=") for argument in arguments):
        # A comma inside brackets belongs to its value.
        depths = accumulate((letter in "[{") - (letter in "]}") for letter in text)
        cuts = [at for at, depth in enumerate(depths) if not depth and text[at] == ","]
        parts = [text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, None], strict=True)]
        values = [parse_override(f"{key}={part}", app.schema)[1] for part in parts]
        if key in tried or not all(parts) or any(values.count(value) > 1 for value in values):
            raise InputError(
                f"--try {key}={text:.100} is no list of different values for a new key.\n"
                "Write it as in --try optimizer.lr=1e-4,3e-4."
            )
        if any(without_secrets(part) != part for part in parts):
            raise InputError(
                f"--try {key} has an address with a password or a query, which the sweep would save.\n"
                "Download it, and name the file."
            )
        tried[key] = values
    return tried
