"""`uv run nox` runs every check but the slow ones; `uv run nox --list` names the sessions."""

import re
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
MEMBERS = {
    tomllib.loads(file.read_text())["project"]["name"]: file.parent.relative_to(ROOT)
    for file in sorted([*ROOT.glob("packages/*/pyproject.toml"), *ROOT.glob("apps/*/pyproject.toml")])
}
# Pins that are chosen, not refreshed: torch-npu asks for this torch, and the benchmark names its peer.
HELD = {"torch", "torch-npu", "torchvision", "transformers", "trl"}

nox.options.default_venv_backend = "none"


def _without_npu(package: str) -> list[str]:
    """Once installed, torch_npu breaks `import torch` on a machine without CANN."""
    return (
        ["--no-extra", "npu"]
        if "\nnpu = " in (ROOT / MEMBERS[package] / "pyproject.toml").read_text()
        else []
    )


@nox.session(venv_backend="uv", reuse_venv=True)
@nox.parametrize("package", list(MEMBERS), ids=list(MEMBERS))
def tests(session: nox.Session, package: str) -> None:
    """Test one package in an environment that holds only what it declares."""
    # Compiling the modules that get imported is quicker than compiling all of torch.
    session.env.update(UV_PROJECT_ENVIRONMENT=session.virtualenv.location, PYTHONDONTWRITEBYTECODE=None)
    only = [
        "--package",
        package,
        "--all-extras",
        *_without_npu(package),
        "--no-default-groups",
        "--group",
        "test",
    ]
    session.run_install("uv", "sync", "--quiet", "--no-compile-bytecode", *only, external=True)
    session.run("pytest", "-q", str(MEMBERS[package] / "tests"), *session.posargs)


@nox.session
def integration(session: nox.Session) -> None:
    """Test the packages together, on real processes and files."""
    session.run("pytest", "-q", "-n", "2", "tests-integration", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, strict mypy on the source, and import-linter."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy", *(str(folder / "src") for folder in MEMBERS.values()))
    session.run("lint-imports")


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Run the quickstarts and the other tests that take minutes."""
    for folder in ("packages/hp-graph", "tests-integration"):
        session.run("pytest", "-q", "-m", "slow", folder, *session.posargs)


@nox.session(default=False)
def npu_contract(session: nox.Session) -> None:
    """Check each name and keyword that hp uses of torch_npu against its source."""
    folder = ROOT / ".nox" / "torch_npu"
    wheel = ["--no-deps", "--no-compile-bytecode", "--python-platform", "x86_64-manylinux_2_28", "torch-npu"]
    session.run("uv", "pip", "install", "--quiet", "--target", str(folder), *wheel)
    session.run("python", "tools/npu_contract.py", str(folder))


@nox.session(default=False)
def pins(session: nox.Session) -> None:
    """Pin every third-party package at its newest version that fits."""
    file = ROOT / "pyproject.toml"
    before = file.read_text()

    def write(requirements: list[str]) -> None:
        block = "constraint-dependencies = [\n" + "".join(f'    "{pin}",\n' for pin in requirements) + "]"
        file.write_text(re.sub(r"constraint-dependencies = \[.*?\n\]", lambda _: block, before, flags=re.S))

    current = tomllib.loads(before)["tool"]["uv"]["constraint-dependencies"]
    write([pin for pin in current if pin.partition("==")[0] in HELD])
    try:
        session.run("uv", "lock", "--quiet", "--upgrade")
        everything = ["--all-packages", "--all-extras", "--all-groups", "--no-emit-workspace"]
        bare = ["--no-hashes", "--no-header", "--no-annotate"]
        listed = session.run("uv", "export", "--frozen", *everything, *bare, silent=True)
    except BaseException:
        file.write_text(before)
        raise
    lines = [line for line in str(listed).splitlines() if "==" in line]
    names = [line.partition("==")[0] for line in lines]
    # A marker matters only where platforms get different versions.
    write([x if names.count(n) > 1 else x.partition(" ;")[0] for n, x in zip(names, lines, strict=True)])
