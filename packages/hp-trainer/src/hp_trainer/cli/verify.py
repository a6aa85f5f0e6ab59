"""`verify`: compare one step in this layout with the same step on one plain device."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_json_flag, add_run_arguments, config_of, count, launch_ranks
from hp_trainer.cli.starting import starting

USAGE = "[CONFIG.yaml] [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "--model MODEL --data train.jsonl --nproc 2 accelerator.cp_size=2"


def add_arguments(parser: Parser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--nproc", type=count, metavar="N", help="run on N devices of this machine")
    parser.add_argument("--layers", type=count, metavar="N", help="keep only a large model's first N layers")
    parser.add_argument(
        "--precision", choices=("fp32", "bf16"), default="fp32", help="of the step; fp32 by default"
    )
    add_json_flag(parser)


def run(app: App, options: argparse.Namespace) -> int:
    config = config_of(app, options)
    with starting("PyTorch, the data and the model", aside=options.json):
        if (status := launch_ranks(app, options)) is not None:
            return status
        from hp_monitor import as_strict_json
        from hp_trainer.verify.layout import describe, verify_layout

    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        verdict = verify_layout(config, app, options.layers, options.precision)
    if verdict is None:
        return 0
    print(
        json.dumps({"ok": verdict.ok} | as_strict_json(asdict(verdict)))
        if options.json
        else describe(verdict)
    )
    return 0 if verdict.ok else 1
