"""What `--help` prints, for an app and for each of its commands."""

import argparse
from collections.abc import Mapping
from functools import partial
from types import ModuleType

from hp_trainer.app import App
from hp_trainer.cli.arguments import Parser


def app_help(app: App, commands: Mapping[str, ModuleType]) -> str:
    lines = [
        f"usage: {app.name} COMMAND ...",
        f"\n{app.description}\n",
        *(f"  {name:<9}{_summary(command)}" for name, command in commands.items()),
        f"\n`{app.name} COMMAND --help` lists a command's options. To begin:\n",
        f"  {app.name} train --model MODEL --data train.jsonl --out runs/a",
    ]
    lines += [f"  {app.name} train --example {name}" for name in app.examples]
    return "\n".join(lines)


def command_help(app: App, name: str, command: ModuleType) -> str:
    summary = _summary(command)
    parser = Parser(
        prog=f"{app.name} {name}",
        usage=f"%(prog)s {command.USAGE}",
        description=f"{summary[:1].upper()}{summary[1:]}.",
        epilog=f"example:\n  %(prog)s {command.EXAMPLE}",
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100),
        add_help=False,
    )
    command.add_arguments(parser)
    return parser.format_help().rstrip()


def _summary(command: ModuleType) -> str:
    return (command.__doc__ or "").partition(": ")[2].removesuffix(".")
