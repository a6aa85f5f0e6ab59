"""`init`: print a short, commented config, or convert another tool's."""

import argparse
import io
import sys
from contextlib import redirect_stdout
from pathlib import Path

from hp_base import InputError
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, example_of

USAGE = "[--from FILE | --example NAME]"
EXAMPLE = "--from qwen3_lora_sft.yaml > hp.yaml"


def add_arguments(parser: Parser) -> None:
    about = "convert a config of LLaMA-Factory, Axolotl, TRL, open-r1 or ms-swift"
    parser.add_argument("--from", dest="source", type=Path, metavar="FILE", help=about)
    parser.add_argument("--example", metavar="NAME", help="print an example's config")


def run(app: App, options: argparse.Namespace) -> int:
    if options.source and options.example:
        raise InputError("init takes --from or --example.\nGive one of them.")
    if options.source:
        from hp_trainer.cli.converting import converted

        with redirect_stdout(sys.stderr):
            text = converted(options.source, app)
    elif options.example:
        text = example_of(app, options.example).text()
    else:
        text = app.starter.read_text(encoding="utf-8").replace("{app}", app.name)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A config is UTF-8 in any locale.
    print(text, end="")
    return 0
