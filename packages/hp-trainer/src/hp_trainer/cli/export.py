"""`export`: write a run's checkpoint as a Hugging Face folder, or a model as GGUF."""

import argparse
import shlex
from pathlib import Path

from hp_base import InputError, say
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_folder_arguments, count

USAGE = "DIR --to DIR [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "runs/a --to mine --format gguf --quantize q8_0"


def add_arguments(parser: Parser) -> None:
    add_folder_arguments(parser, "a run, or for GGUF also a model", "checkpoint.export_dtype=fp32", Path)
    parser.add_argument("--to", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--step", type=count, metavar="N", help="the checkpoint; the newest by default")
    parser.add_argument(
        "--format", choices=["hf", "gguf"], default="hf", help="gguf is for Ollama and llama.cpp"
    )
    parser.add_argument("--quantize", type=str.lower, choices=["q8_0", "q4_k_m"], help="for GGUF")


def run(app: App, options: argparse.Namespace) -> int:
    to = options.to.expanduser()
    if options.format == "gguf":
        from hp_trainer.inference.gguf import export_gguf

        words = export_gguf(app, options.dir, to, options.settings, options.step, options.quantize)
        say(f"The model is in {to}. Serve it with either:")
        say("  " + shlex.join(["llama-server", "--model", str(to / "model.gguf"), *words]))
        say("  " + shlex.join(["ollama", "create", "mine", "--file", str(to / "Modelfile")]))
        return 0
    assert options.format == "hf", "each format needs its branch above"
    if options.quantize:
        raise InputError("--quantize is for GGUF.\nAdd --format gguf, or leave it out.")
    from hp_trainer.inference.export import export_run

    say(f"Step {export_run(options.dir, to, options.settings, app.schema, options.step)} is in {to}.")
    return 0
