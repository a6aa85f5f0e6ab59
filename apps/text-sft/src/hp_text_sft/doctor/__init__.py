"""`doctor`: test hp on this machine, say what is slow and why, and write a report."""

import argparse
import os
import time
from pathlib import Path

from hp_trainer import App, InputError

USAGE = "[--only NAME ...] [--report FILE] [--strict]"
EXAMPLE = "--only dense-nf4 speed"
_TITLE = "# hp on "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these checks")
    about = "where to write the report; hp-doctor.md by default"
    parser.add_argument("--report", type=Path, default=Path("hp-doctor.md"), metavar="FILE", help=about)
    parser.add_argument("--strict", action="store_true", help="fail if a kernel is turned off, too")


def run(app: App, options: argparse.Namespace) -> int:
    _check_destination(file := options.report)
    from hp_text_sft.doctor import checks, machine, running

    known = {check.name: check for check in checks.all_checks()}
    if unknown := [name for name in options.only or () if name not in known]:
        raise InputError(f"--only {unknown[0]} names no check.\nChoose from {', '.join(known)}.")
    name, found, slow = machine.describe()
    print(head := f"{_TITLE}{name}\n\n{_listed(found)}\n", flush=True)
    began = time.monotonic()
    outcomes = running.run_all([known[name] for name in dict.fromkeys(options.only or known)])
    slow += dict.fromkeys(line for outcome in outcomes for line in outcome.fallbacks)
    failed = [outcome for outcome in outcomes if outcome.status == "FAILED"]
    ran = sum(outcome.status != "not run" for outcome in outcomes)
    verdict = f"{ran - len(failed)} of {ran} checks passed, in {time.monotonic() - began:.0f} s."
    causes = f"## What is slow, and why\n\n{_listed(slow or ['Nothing was found.'])}\n"
    rows = (
        f"| {one.name} | {one.status} | {one.seconds:.0f} | {one.remark.replace('|', '/')} |"
        for one in outcomes
    )
    table = "| check | result | seconds | remark |", "| --- | --- | --- | --- |", *rows
    logs = (f"\n## {one.name}\n\n````\n{one.output}\n````" for one in failed)
    file.write_text(
        "\n".join([head, causes, f"## Checks\n\n{verdict}\n", *table, *logs, ""]), encoding="utf-8"
    )
    print(f"\n{causes}\n{verdict} Attach {file} to a bug report.")
    return int(bool(failed) or (options.strict and any(outcome.fallbacks for outcome in outcomes)))


def _check_destination(file: Path) -> None:
    if (
        file.is_dir()
        or not file.parent.is_dir()
        or not os.access(file if file.exists() else file.parent, os.W_OK)
    ):
        raise InputError(
            f"{file} cannot be written.\nGive --report a file in a folder that you can write to."
        )
    if file.is_file():
        with file.open("rb") as earlier:
            if earlier.read(len(_TITLE)) != _TITLE.encode():
                raise InputError(f"{file} exists, and is no earlier report.\nGive another --report.")


def _listed(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)
