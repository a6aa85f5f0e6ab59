"""`uv run nox` runs every check but the slow ones; `uv run nox --list` names the sessions."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import nox
from nox.command import CommandFailed
from packaging.version import Version

from hp_release.installs import Trial, borrow_bytecode
from hp_release.workspace import Workspace

ROOT = Path(__file__).parent
WORKSPACE = Workspace(ROOT)
MEMBERS = {name: member.folder.relative_to(ROOT) for name, member in WORKSPACE.members.items()}
FROM_GIT = {f"git-{name}": name for name, folder in MEMBERS.items() if folder.parts[0] == "apps"}
# Pins that are chosen, not refreshed: torch-npu asks for this torch, and the benchmark names its peer.
HELD = {"torch", "torch-npu", "torchvision", "transformers", "trl"}
ON_THE_FLOORS = (
    "equal_to_one_device",
    "export",
    "graph",
    "lora",
    "low_precision",
    "muon",
    "parallel_layouts",
    "plan",
    "prefixes",
    "resume",
    "vision",
)
TWO_CORES = ("-n", "2", "--dist", "worksteal")

nox.options.default_venv_backend = "none"
nox.options.parallel = 2  # of the sessions that allow it, which keep to about one core each


def _extras(package: str) -> list[str]:
    """Once installed, torch_npu breaks `import torch` on a machine without CANN. `hybrid` is for a GPU."""
    return [extra for extra in WORKSPACE.members[package].extras if extra not in ("npu", "hybrid")]


def _pytest_each(session: nox.Session, runs: list[list[str]]) -> None:
    """Folders run apart, since their helper modules share names. One that fails does not stop the next."""
    failed = []
    # With posargs, status 5 says that they chose none of a folder's tests.
    passes = [0, 5] if session.posargs else [0]
    for words in runs:
        try:
            session.run("pytest", "-q", *words, *session.posargs, success_codes=passes)
        except CommandFailed:
            failed.append(words[0])
    if failed:
        session.error(f"tests failed in the runs that begin with {', '.join(failed)}")


@nox.session(allow_parallel=True)
def lint(session: nox.Session) -> None:
    """Run ruff, strict mypy and import-linter, and check what the packages declare."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("hp-release", "check")
    session.run("mypy", *(str(folder / "src") for folder in MEMBERS.values()), "tools/release/src")
    session.run("lint-imports")


@nox.session(venv_backend="uv", reuse_venv=True, allow_parallel=True)
@nox.parametrize("package", list(MEMBERS), ids=list(MEMBERS))
def tests(session: nox.Session, package: str) -> None:
    """Test one package in an environment that holds only what it declares."""
    location = session.virtualenv.location
    session.env.update(UV_PROJECT_ENVIRONMENT=location, PYTHONDONTWRITEBYTECODE=None)
    extras = [f"--extra={extra}" for extra in _extras(package)]
    only = ["--package", package, *extras, "--no-default-groups", "--group", "test"]
    session.run_install("uv", "sync", "--quiet", "--no-compile-bytecode", *only, external=True)
    borrow_bytecode(Path(location))
    session.run("pytest", "-q", str(MEMBERS[package] / "tests"), *session.posargs)


@nox.session(allow_parallel=True)
def tools(session: nox.Session) -> None:
    """Test hp-release, on temporary repositories."""
    session.run("pytest", "-q", "-p", "no:hp_testkit", "tools/release/tests", *session.posargs)


@nox.session
def integration(session: nox.Session) -> None:
    """Test the packages together, on real processes and files."""
    session.run("pytest", "-q", *TWO_CORES, "tests-integration", *session.posargs)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Run the quickstarts and the other tests that take minutes."""
    files = [*ROOT.glob("*/*/tests/*.py"), *ROOT.glob("tests-integration/*.py")]
    folders = {file.parent for file in files if "mark.slow" in file.read_text(encoding="utf-8")}
    chosen = ("-m", "slow and not gpu", *TWO_CORES)
    _pytest_each(session, [[str(folder.relative_to(ROOT)), *chosen] for folder in sorted(folders)])


@nox.session(default=False)
def cards(session: nox.Session) -> None:
    """Test every method, recipe and choice of `auto` on emulated GPUs, and Inductor's kernels for them."""
    session.run("pytest", "-q", "-m", "cards", *TWO_CORES, "tests-integration", *session.posargs)


@nox.session(default=False)
def families(session: nox.Session) -> None:
    """Compare every causal LM family with plain transformers, and write docs/families.md."""
    session.run("python", "tools/families.py", *session.posargs)


@nox.session(default=False)
def gpu(session: nox.Session) -> None:
    """Test the CUDA paths. Without a GPU this fails, and does not skip."""
    import torch

    if not torch.cuda.is_available():
        session.error(f"torch {torch.__version__} finds no CUDA device. Run this on a machine with a GPU.")
    session.run("hp-text-sft", "doctor", "--strict")
    session.run("pytest", "-m", "gpu", "tests-integration", *session.posargs)


@nox.session(default=False)
@nox.parametrize("way", [nox.param(way, id=way) for way in (*MEMBERS, *FROM_GIT, "pip")])
def install(session: nox.Session, way: str) -> None:
    """Install outside the checkout and run the README's example. Posargs are KEY=VALUE for quickstarts."""
    with tempfile.TemporaryDirectory(prefix="hp-install-") as folder:
        trial = Trial(WORKSPACE, Path(folder), session.posargs)
        if way in FROM_GIT:
            trial.from_git_with_uv(FROM_GIT[way])
        elif way == "pip":
            trial.from_clone_with_pip()
        else:
            trial.from_wheels(way)


@nox.session(default=False, venv_backend="uv")
def floors(session: nox.Session) -> None:
    """Test with the lowest versions that the packages admit."""
    session.env.update(PYTHONDONTWRITEBYTECODE=None, WANDB_ERROR_REPORTING="false")
    members = [f"--editable={folder}[{','.join(_extras(name))}]" for name, folder in MEMBERS.items()]
    # With the config, uv would obey the pins.
    session.install("--no-config", "--resolution=lowest-direct", *members)
    listed = session.run("uv", "pip", "list", "--quiet", "--format=json", silent=True, external=True)
    got = {package["name"]: package["version"] for package in json.loads(str(listed))}
    # What only the tests need must raise none of those versions.
    held = [
        f"{name}=={version}" for name, version in got.items() if name not in MEMBERS and name != "hp-testkit"
    ]
    for_tests = ("--editable=tools/testkit", "pytest-xdist", "datasets>=4.7", "openpyxl", "pandas")
    session.install("--no-config", *for_tests, *held)
    for name in ("torch", "transformers"):
        if Version(got[name].partition("+")[0]) != WORKSPACE.floor(name):
            session.error(f"{name} is {got[name]}, and the packages admit {WORKSPACE.floor(name)}.")
        session.log(f"{name} is {got[name]}")
    files = [f"tests-integration/test_{name}.py" for name in ON_THE_FLOORS]
    _pytest_each(session, [*([str(folder / "tests")] for folder in MEMBERS.values()), [*files, *TWO_CORES]])


def _find_or_install(session: nox.Session, program: str, package: str) -> None:
    """Put a program on the session's PATH: the one that is there, or conda-forge's through micromamba."""
    folder = ROOT / ".nox" / program
    if shutil.which(program):
        return
    if not (folder / "bin" / program).exists():
        if not shutil.which("micromamba"):
            session.error(f"there is no {program} on PATH. Install it, or micromamba.")
        source = ["--override-channels", "--channel", "conda-forge", package]
        session.run("micromamba", "create", "--quiet", "--yes", "--prefix", str(folder), *source)
    os.environ["PATH"] += os.pathsep + str(folder / "bin")


@nox.session(default=False)
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows with actionlint."""
    _find_or_install(session, "actionlint", "actionlint")
    session.run("actionlint")


@nox.session(default=False)
def serving(session: nox.Session) -> None:
    """Test the GGUF export in a real llama-server and a real Ollama."""
    _find_or_install(session, "llama-server", "llama.cpp=*=cpu*")
    _find_or_install(session, "ollama", "ollama=*=cpu*")
    session.run("pytest", "-q", "-m", "serving", "tests-integration/test_serving.py", *session.posargs)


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

    write([pin for pin in WORKSPACE.pins() if pin.partition("==")[0] in HELD])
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
