"""`serve`: give OpenAI's API on a trained model."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from hp_base import InputError
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_folder_arguments
from hp_trainer.cli.starting import starting_to_generate

USAGE = "DIR [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "runs/a --port 8000"


def add_arguments(parser: Parser) -> None:
    add_folder_arguments(parser, "a run, a model or an adapter", "generation.temperature=0.7")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key in HP_SERVE_KEY")
    parser.add_argument(
        "--port", type=_up_to_65535, default=8000, metavar="N", help="8000; 0 takes a free one"
    )
    parser.add_argument(
        "--max-queue", type=_up_to_65535, default=256, metavar="N", help="the most answers that wait; 256"
    )
    parser.add_argument(
        "--sampler",
        type=_folder,
        metavar="DIR",
        help="sample for training runs, whose adapters are under DIR",
    )


def run(app: App, options: argparse.Namespace) -> int:
    if not all(map(find_spec, ("starlette", "uvicorn"))):
        raise InputError(
            "serve needs Starlette and Uvicorn.\n"
            "Install the app's extra serve, or run: pip install starlette uvicorn"
        )
    with starting_to_generate(aside=True):
        from hp_sampling.server import Listener
        from hp_trainer.inference.serve import serve

    listener = Listener(options.host, options.port, os.environ.get("HP_SERVE_KEY", "").strip())
    with listener.socket:
        serve(app, options.dir, options.settings, listener, options.max_queue, options.sampler)


def _folder(text: str) -> Path:
    if not (text and (path := Path(text).expanduser()).is_dir()):
        raise argparse.ArgumentTypeError(f"{text!r} is no folder; make it first")
    return path


def _up_to_65535(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 65535")
    return int(text)
