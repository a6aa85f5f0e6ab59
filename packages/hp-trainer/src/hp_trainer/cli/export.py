"""`export`: write a run's checkpoint as a Hugging Face folder, or a model as GGUF, or upload it."""

import argparse
import shlex
from pathlib import Path

from hp_base import InputError, TrainingError, say
from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser, add_folder_arguments, count
from hp_trainer.cli.starting import starting

USAGE = "DIR [--to DIR] [--push OWNER/NAME] [OPTIONS] [KEY=VALUE ...]"
EXAMPLE = "runs/a --to mine --format gguf --quantize q8_0"


def add_arguments(parser: Parser) -> None:
    add_folder_arguments(
        parser, "a run, or for GGUF and --push also a model", "checkpoint.export_dtype=fp32", Path
    )
    parser.add_argument("--to", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--step", type=count, metavar="N", help="the checkpoint; the newest by default")
    parser.add_argument(
        "--format", choices=["hf", "gguf"], default="hf", help="gguf is for Ollama and llama.cpp"
    )
    parser.add_argument("--quantize", type=str.lower, choices=["q8_0", "q4_k_m"], help="for GGUF")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload it to the Hub, as a private model")
    parser.add_argument("--public", action="store_true", help="with --push, as a public one")


def run(app: App, options: argparse.Namespace) -> int:
    if options.quantize and options.format != "gguf":
        raise InputError("--quantize is for GGUF.\nAdd --format gguf, or leave it out.")
    if options.push is None and options.public:
        raise InputError("--public is for an upload.\nAdd --push OWNER/NAME, or leave it out.")
    if options.push is None and options.to is None:
        raise InputError("the export has nowhere to go.\nAdd --to DIR, or --push OWNER/NAME.")
    with starting("PyTorch and the model"):
        import hp_trainer.inference.export  # noqa: F401
    if options.push is not None:
        _push(app, options)
    else:
        _export(app, options, options.to.expanduser())
    return 0


def _push(app: App, options: argparse.Namespace) -> None:
    from hp_models import HubRepository
    from hp_trainer.inference.push import push_folder, push_model, scratch_folder

    repository = HubRepository(options.push, public=options.public)
    if options.to:
        _export(app, options, to := options.to.expanduser())
        try:
            push_folder(to, repository)
        except (InputError, TrainingError):
            # The same command would now be refused, since that folder is not empty.
            again = [app.name, "export", str(to), "--push", options.push]
            say(f"To send that export: {shlex.join([*again, '--public'] if options.public else again)}")
            raise
    elif options.format == "gguf":
        from hp_trainer.inference.gguf import export_gguf

        with scratch_folder() as to:
            export_gguf(app, options.dir, to, options.settings, options.step, options.quantize)
            push_folder(to, repository)
    else:
        push_model(app, options.dir, options.settings, options.step, repository)


def _export(app: App, options: argparse.Namespace, to: Path) -> None:
    if options.format == "gguf":
        from hp_trainer.inference.gguf import export_gguf

        words = export_gguf(app, options.dir, to, options.settings, options.step, options.quantize)
        say(f"The model is in {to}. Serve it with either:")
        say("  " + shlex.join(["llama-server", "--model", str(to / "model.gguf"), *words]))
        say("  " + shlex.join(["ollama", "create", "mine", "--file", str(to / "Modelfile")]))
        return
    assert options.format == "hf", "each format needs its branch above"
    from hp_trainer.inference.export import export_run

    say(f"Step {export_run(options.dir, to, options.settings, app.schema, options.step)} is in {to}.")
