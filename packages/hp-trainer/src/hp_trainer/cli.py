"""The command line that every app shares."""

import argparse
import os
import re
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from hp_trainer.app import App, Example
from hp_trainer.errors import RESUMES, InputError, TrainingError
from hp_trainer.launch import claim_failure, hand_over, launch
from hp_trainer.output import labelled, quieten_if_asked, without_secrets
from hp_trainer.stopping import (
    OUT_OF_TIME,
    Signalled,
    end_with_parent,
    handling,
    process_began,
    raise_signalled,
)

if TYPE_CHECKING:
    from hp_trainer.config.schema import Config

_HELP = """\
usage: {name} COMMAND ...

{description}

  train   RUN [--nproc N]              train, resume if the folder holds a run, export
  data    RUN [--show N] [--json]      what would be trained on; loads no weights
  verify  RUN [--nproc N] [--json]     one step in this layout against one plain device
  plan    RUN [--devices N] [--json]   what fits, and which layout to use; loads no weights
  export  DIR --to DIR [--step N]      a checkpoint as a Hugging Face folder
  chat    DIR [--prompt TEXT]          try a trained model
  chat    DIR --data FILE --to FILE    answer each record's last turn, into a file
  init    [--example NAME]             print a short, commented config

RUN = [CONFIG.yaml] [--example NAME] [--model M] [--data SOURCE] [--out DIR] [KEY=VALUE ...]
verify also takes --layers N, to keep a large model's first layers.
plan also takes --device-memory 80GB, for accelerators that this machine lacks.
chat also takes --max-new-tokens N [512], data.KEY=VALUE, and for a VLM --image FILE.

  {name} train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out runs/a
  {name} train runs/a/config.yaml training.epochs=3 --nproc 2

examples: {examples}"""
_OVERRIDE = re.compile(r"[A-Za-z_][\w.-]*=")
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Read error|Broken pipe|remote process exited")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.\nSee {self.prog} --help.")


def main(app: App, argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or {"-h", "--help"} & set(arguments):
        text = _HELP.format(name=app.name, description=app.description, examples=", ".join(app.examples))
        print(text, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    quieten_if_asked()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        end_with_parent()
    try:
        with handling(raise_signalled):
            return hand_over(_run(app, arguments))
    except InputError as error:
        status, message = 2, labelled("error", str(error))
    except TrainingError as error:
        status, message = 1, labelled("error", str(error))
    except KeyboardInterrupt as stop:
        status, message = 128 + (stop.number if isinstance(stop, Signalled) else 2), "interrupted"
    except BrokenPipeError:
        # As under `| head`: keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        status, message = 1, without_secrets(traceback.format_exc().rstrip())
        if _LOST_PEER.search(str(error)):
            # The cause is elsewhere, and should be heard first.
            time.sleep(3)
            message = labelled("error", f"another rank has gone.\n{RESUMES}")
    with claim_failure(status) as first:
        if first:
            print(message, file=sys.stderr, flush=True)
    return status


def _run(app: App, arguments: list[str]) -> int:
    command = arguments[0]
    options = _parser(app, command).parse_intermixed_args(arguments[1:])
    if command == "init":
        starter = (Path(__file__).parent / "config" / "starter.yaml").read_text(encoding="utf-8")
        print(
            _example(app, options.example).text() if options.example else starter.replace("{app}", app.name),
            end="",
        )
    elif command in ("train", "verify"):
        config = _config(app, options)
        if command == "train" and config.output_dir is None:
            raise InputError("output_dir is missing.\nGive --out, or set it in a config.")
        if "TORCHELASTIC_RUN_ID" not in os.environ and (options.nproc or 1) > 1:
            return launch(app.module, arguments, options.nproc)
        if options.nproc and options.nproc != int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            raise InputError("--nproc differs from the number of ranks that torchrun started.\nLeave it out.")
        if command == "verify":
            from hp_trainer.commands.verify import verify

            return verify(config, app, layers=options.layers, as_json=options.json)
        from hp_trainer.commands.train import run_training

        example = _example(app, options.example) if options.example else None
        result = run_training(config, app, began=process_began(), example=example)
        return {"interrupted": 128 + result.signal, "out of time": OUT_OF_TIME}.get(result.status, 0)
    elif command == "data":
        config = _config(app, options)
        from hp_trainer.commands.data import show_data

        show_data(config, app, show=options.show, as_json=options.json)
    elif command == "plan":
        config = _config(app, options)
        from hp_trainer.commands.plan import show_plan

        show_plan(config, app, devices=options.devices, memory=options.device_memory, as_json=options.json)
    elif command == "export":
        from hp_trainer.commands.export import export_run

        export_run(options.dir, options.to, options.settings, step=options.step)
    else:
        if (options.data is None) != (options.to is None) or (options.data and options.prompt is not None):
            raise InputError("chat takes --prompt, or --data with --to, or neither.\nGive one of these.")
        from hp_trainer.commands.chat import chat

        asked = (options.prompt, options.image, options.data, options.to)
        chat(app, options.dir, *asked, options.settings, options.max_new_tokens)
    return 0


def _parser(app: App, command: str) -> _Parser:
    parser = _Parser(prog=app.name, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    if command in ("train", "data", "verify", "plan"):
        add("settings", nargs="*")
        for flag in ("--example", "--model", "--data", "--out"):
            add(flag)
    if command == "train":
        add("--nproc", type=_count)
    elif command == "verify":
        add("--nproc", type=_count)
        add("--layers", type=_count)
        add("--json", action="store_true")
    elif command == "data":
        add("--show", type=int)
        add("--json", action="store_true")
    elif command == "plan":
        add("--devices", type=_count)
        add("--device-memory", type=_bytes)
        add("--json", action="store_true")
    elif command == "export":
        add("dir", type=Path, metavar="DIR")
        add("settings", nargs="*", default=[])
        add("--to", type=Path, required=True)
        add("--step", type=_count)
    elif command == "chat":
        add("dir", metavar="DIR")
        add("settings", nargs="*", default=[])
        add("--prompt")
        add("--image", action="append", default=[])
        add("--data")
        add("--to", type=Path)
        add("--max-new-tokens", type=_count, default=512)
    elif command == "init":
        add("--example")
    else:
        parser.error(
            f"unknown command {command!r}; the commands are train, data, verify, plan, export, chat and init"
        )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _bytes(text: str) -> int:
    """A bare number is in GB."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([MGT])(?:I?B)?)?", text.upper())
    if not found or not (size := int(float(found[1]) * 1024 ** (2 + "MGT".index(found[2] or "G")))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB")
    return size


def _example(app: App, name: str) -> Example:
    if name not in app.examples:
        raise InputError(f"there is no example {name!r}.\nThe examples are: {', '.join(app.examples)}.")
    return app.examples[name]


def _config(app: App, options: argparse.Namespace) -> "Config":
    from hp_trainer.config.reading import parse_override, read_file, read_text, validate

    files = [setting for setting in options.settings if not _OVERRIDE.match(setting)]
    if len(files) + bool(options.example) > 1:
        raise InputError(
            f"{files[-1]!r} is not KEY=VALUE, and a run has one config or example.\nRemove or correct it."
        )
    content = read_file(Path(files[0])) if files else {}
    if options.example:
        content = read_text(_example(app, options.example).text(), options.example)
    flags = {"model.name_or_path": options.model, "data.source": options.data, "output_dir": options.out}
    overrides = [(key, value) for key, value in flags.items() if value is not None]
    return validate(content, overrides + [parse_override(s) for s in options.settings if s not in files])
