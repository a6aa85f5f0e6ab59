"""What the commands' arguments have in common: their types, and the config that they give."""

import argparse
import os
import re
import shlex
from pathlib import Path
from typing import NoReturn

from hp_base import InputError
from hp_trainer.app import App, Example
from hp_trainer.config.limits import MAX_LOCAL_RANKS
from hp_trainer.config.reading import parse_override, read_file, read_text, validate, without_trust
from hp_trainer.config.schema import Config
from hp_trainer.runtime.launcher import launch

_OVERRIDE = re.compile(r"[A-Za-z_][\w.-]*=")
_LAUNCHED_APP = "HP_LAUNCHED_APP"  # A copy of an app keeps its `module`, so the ranks check what they run.


class Parser(argparse.ArgumentParser):
    """It raises InputError where argparse would print and exit."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.\nSee {self.prog} --help.")


def add_run_arguments(parser: Parser) -> None:
    """Add the arguments that describe a run, which `config_of` reads."""
    about = "a config, and keys that override it, such as optimizer.lr=1e-4"
    parser.add_argument("settings", nargs="*", metavar="CONFIG.yaml KEY=VALUE", help=about)
    parser.add_argument("--model", help="a name on the Hub, or a folder")
    parser.add_argument("--data", metavar="SOURCE", help="a file, a folder, a URL or a data set on the Hub")
    parser.add_argument("--out", metavar="DIR", help="the run's folder")
    parser.add_argument("--example", metavar="NAME", help="take the config and the data of an example")


def add_folder_arguments(parser: Parser, folder: str, keys: str, kind: type = str) -> None:
    """Add a run's or a model's folder, and the keys after it."""
    parser.add_argument("dir", type=kind, metavar="DIR", help=folder)
    parser.add_argument("settings", nargs="*", default=[], metavar="KEY=VALUE", help=f"such as {keys}")


def add_json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def config_of(app: App, options: argparse.Namespace, *, trusted: bool = False) -> Config:
    """Return the checked config of a file or an example, with the flags and each KEY=VALUE applied.

    Only a `trusted` file can let a model's code run.
    """
    files = [setting for setting in options.settings if not _OVERRIDE.match(setting)]
    if len(files) > (0 if options.example else 1):
        raise InputError(
            f"{files[-1]!r} is not KEY=VALUE, and a run has one config or example.\nRemove or correct it."
        )
    file = Path(files[0]) if files else None
    content = read_file(file) if file else {}
    if file and not isinstance(content.get("model"), dict) and _is_of_another_tool(content):
        raise InputError(
            f"{file} is a config of another tool.\n"
            f"Convert it: {app.name} init --from {shlex.quote(str(file))} > hp.yaml"
        )
    if options.example:
        content = read_text(example_of(app, options.example).text(), options.example)
    flags = {"model.name_or_path": options.model, "data.source": options.data, "output_dir": options.out}
    overrides = [(key, value) for key, value in flags.items() if value is not None]
    overrides += [parse_override(setting, app.schema) for setting in options.settings if setting not in files]
    return validate(content if trusted else without_trust(content), overrides, app.schema, file)


def _is_of_another_tool(content: dict[str, object]) -> bool:
    from hp_convert import is_of_another_tool  # Its tables' classes would slow every start.

    return is_of_another_tool(content)


def post_training_command(options: argparse.Namespace) -> str:
    """Return the command with which hp-post-train trains on the same model and data."""
    has_folder = any(not _OVERRIDE.match(one) or one.startswith("output_dir=") for one in options.settings)
    out = options.out or (None if has_folder else "runs/preferences")
    flags = {"--model": options.model, "--data": options.data, "--out": out}
    given = (word for flag, value in flags.items() if value for word in (flag, value))
    return shlex.join(["hp-post-train", "train", *given, *options.settings])


def example_of(app: App, name: str) -> Example:
    if name not in app.examples:
        raise InputError(f"there is no example {name!r}.\nThe examples are: {', '.join(app.examples)}.")
    return app.examples[name]


def launch_ranks(app: App, options: argparse.Namespace) -> int | None:
    """Run this command on `--nproc` ranks and return their status, or None if this process is to run it."""
    if (options.nproc or 1) > MAX_LOCAL_RANKS:
        raise InputError(
            f"--nproc {options.nproc} is over the limit of {MAX_LOCAL_RANKS:,}.\n"
            "Give the number of this machine's devices."
        )
    parts = (app.algorithm, app.engine)
    this_app = " ".join([app.name, *(getattr(part, "__qualname__", type(part).__name__) for part in parts)])
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        if (options.nproc or 1) > 1:
            os.environ[_LAUNCHED_APP] = this_app
            return launch(app.module, options.argv, options.nproc)
    elif os.environ.get(_LAUNCHED_APP, this_app) != this_app:
        raise InputError(
            f"--nproc runs `python -m {app.module}`, which is another app than the one that was started.\n"
            "Set App.module to the module that calls hp_trainer.main with your app."
        )
    if options.nproc and options.nproc != int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        raise InputError("--nproc differs from the number of ranks that torchrun started.\nLeave it out.")
    return None


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, within the limit of 10^18")
    return int(text)


def size_in_bytes(text: str) -> int:
    """Parse a size such as 80GB. A bare number is in GB."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([MGT])(?:I?B)?)?", text.upper())
    size = float(found[1]) * 1024 ** (2 + "MGT".index(found[2] or "G")) if found else 0
    if not 1 <= size <= 2**60:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB")
    return int(size)
