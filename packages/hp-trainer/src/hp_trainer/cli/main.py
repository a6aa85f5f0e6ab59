"""The table of commands, and how a failure becomes one message and an exit status.

Each command is a file with `add_arguments` and `run`, and imports torch only inside `run`. Its docstring,
`USAGE` and `EXAMPLE` make its help.
"""

import importlib
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from types import ModuleType

from hp_base import InputError, TrainingError, labelled, printable, without_secrets
from hp_trainer.app import App
from hp_trainer.cli import chat, compare, data, evaluate, export, init, plan, serve, sweep, train, verify
from hp_trainer.cli.arguments import Parser, post_training_command
from hp_trainer.cli.help import app_help, command_help
from hp_trainer.errors import RESUMES, NeedsPostTraining, OtherRankFailed, explaining_out_of_memory
from hp_trainer.runtime.launcher import claim_failure, hand_over
from hp_trainer.runtime.process import allocator_defaults, quiet_libraries
from hp_trainer.runtime.signals import LAUNCHER, Signalled, end_with_parent, handling, raise_signalled

_COMMANDS = {
    "train": train,
    "data": data,
    "verify": verify,
    "plan": plan,
    "eval": evaluate,
    "sweep": sweep,
    "compare": compare,
    "export": export,
    "chat": chat,
    "serve": serve,
    "init": init,
}
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Read error|Broken pipe|remote process exited")
# A rank whose failure follows from another's waits so long, so that the cause is printed first.
_SECONDS_FOR_THE_CAUSE = 3


def main(app: App, argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    status, has_failed = _outcome(app, list(sys.argv[1:] if argv is None else argv))
    threads = (one for one in threading.enumerate() if one is not threading.main_thread())
    # A scoring function that was given up may have left a thread that never ends, and Python would wait.
    if argv is None and has_failed and any(not one.daemon for one in threads):
        sys.stdout.flush()
        os._exit(status)
    return status


def _commands(app: App) -> dict[str, ModuleType]:
    return _COMMANDS | {name: importlib.import_module(module) for name, module in app.commands.items()}


def _outcome(app: App, arguments: list[str]) -> tuple[int, bool]:
    """Return the process's exit status, and whether the command failed, which a rank's status may hide."""
    if not arguments or {"-h", "--help"} & set(arguments):
        commands = _commands(app)
        command = commands.get(arguments[0]) if arguments else None
        text = command_help(app, arguments[0], command) if command else app_help(app, commands)
        print(text, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2, False
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get(LAUNCHER) == str(os.getppid()):
        end_with_parent()
    try:
        with quiet_libraries(), allocator_defaults(), handling(raise_signalled), explaining_out_of_memory():
            status = _run(app, arguments)
            return hand_over(status), status != 0
    except InputError as error:
        status, message = 2, labelled("error", str(error))
    except TrainingError as error:
        time.sleep(_SECONDS_FOR_THE_CAUSE if isinstance(error, OtherRankFailed) else 0)
        status, message = 1, labelled("error", str(error))
    except KeyboardInterrupt as stop:
        status, message = 128 + (stop.number if isinstance(stop, Signalled) else 2), "interrupted"
    except BrokenPipeError:
        # This happens under `| head`. The flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141, True
    except Exception as error:
        status, message = 1, printable(without_secrets(traceback.format_exc().rstrip()))
        if _LOST_PEER.search(str(error)):
            time.sleep(_SECONDS_FOR_THE_CAUSE)
            message = labelled("error", f"another rank has gone.\n{RESUMES}")
    with claim_failure(status) as first:
        if first:
            print(message, file=sys.stderr, flush=True)
    return status, True


def _run(app: App, arguments: list[str]) -> int:
    parser = Parser(prog=app.name, add_help=False, allow_abbrev=False)
    if (command := (commands := _commands(app)).get(arguments[0])) is None:
        *others, last = commands
        parser.error(f"unknown command {arguments[0]!r}; the commands are {', '.join(others)} and {last}")
    parser.prog += f" {arguments[0]}"
    command.add_arguments(parser)
    parser.set_defaults(argv=arguments)
    options = parser.parse_intermixed_args(arguments[1:])
    try:
        status: int = command.run(app, options)
    except NeedsPostTraining as error:
        if app.algorithm or app.media or command not in (train, data, verify, plan, sweep):
            raise
        raise InputError(
            f"{error}\nTo learn from the bad answers too, run: {post_training_command(options)}"
        ) from None
    return status
