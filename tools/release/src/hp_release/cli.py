"""`hp-release`, run in the root of the checkout."""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hp_release import releasing
from hp_release.checks import faults
from hp_release.workspace import ReleaseError, Workspace, affected


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return _run(Workspace(Path.cwd()), options)
    except ReleaseError as error:
        print("error: " + str(error).replace("\n", "\n       "), file=sys.stderr)
        return 2
    except subprocess.CalledProcessError:
        return 1  # the command has said why


def _run(workspace: Workspace, options: argparse.Namespace) -> int:
    if options.command == "check":
        for line in (found := faults(workspace)):
            print(line)
        return 1 if found else 0
    if options.command == "affected":
        names = affected(workspace, options.since) if options.since else sorted(workspace.members)
        print(json.dumps(names) if options.json else "\n".join(names))
    elif options.command == "bump":
        releasing.bump(workspace, options.package, options.to, dry_run=options.dry_run)
    elif options.command == "tag":
        releasing.tag(workspace, options.package, dry_run=options.dry_run)
    else:
        member = releasing.chosen(workspace, options.package)
        for each in workspace.with_siblings(member.name) if options.siblings else [member]:
            releasing.build(each, options.out, dry_run=options.dry_run)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hp-release", description="Check, version and build hp's packages.")
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("check", help="check sibling ranges, imports, licences and changelogs")
    listing = add("affected", help="list the packages that a change affects")
    listing.add_argument("--since", metavar="REF", help="without it, all packages")
    listing.add_argument("--json", action="store_true")
    bump = add("bump", help="raise a package's version, and the siblings' ranges on it")
    tag = add("tag", help="tag a package's version")
    build = add("build", help="build the sdist and the wheel of a package, or of a tag")
    for command in (bump, tag, build):
        command.add_argument("package")
        command.add_argument("--dry-run", action="store_true", help="say what would be done")
    bump.add_argument("to", help="major, minor, patch or X.Y.Z")
    build.add_argument("--siblings", action="store_true", help="also those that it needs")
    build.add_argument("--out", type=Path, default=Path("dist"), metavar="DIR")
    return parser
