"""`export`: write a run's checkpoint as a Hugging Face folder, or a model as GGUF."""

import argparse
import shlex
from pathlib import Path

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, count
from hp_trainer.errors import InputError
from hp_trainer.runtime.console import say


def add_arguments(parser: Parser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("settings", nargs="*", default=[])
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--step", type=count)
    parser.add_argument("--format", choices=["hf", "gguf"], default="hf")
    parser.add_argument("--quantize", type=str.lower, choices=["q8_0", "q4_k_m"])


def run(app: App, options: argparse.Namespace) -> int:
    to = options.to.expanduser()
    if options.format == "gguf":
        from hp_trainer.inference.gguf.export import export_gguf

        export_gguf(app, options.dir, to, options.settings, options.step, options.quantize)
        model, modelfile = (shlex.quote(str(to / name)) for name in ("model.gguf", "Modelfile"))
        say(f"The model is in {to}. Serve it with either:")
        say(f"  llama-server --model {model}\n  ollama create mine --file {modelfile}")
        return 0
    if options.quantize:
        raise InputError("--quantize is for GGUF.\nAdd --format gguf, or leave it out.")
    from hp_trainer.inference.export import export_run

    say(f"Step {export_run(options.dir, to, options.settings, app.schema, options.step)} is in {to}.")
    return 0
