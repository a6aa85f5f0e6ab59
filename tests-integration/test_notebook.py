"""The Colab notebook's cells: in IPython in a new environment, and their commands on an emulated T4."""

import json
import os
import re
import shlex
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest

from hp_release.installs import borrow_bytecode
from hp_release.workspace import Workspace
from hp_testkit.cuda import needs_emulator, run_on
from manual import ROOT
from runs import command

NOTEBOOK = ROOT / "notebooks" / "colab-qlora.ipynb"
# Quotes, braces and a dollar must reach the model as they are.
PROMPT = 'It\'s {MODEL} for $HOME; "twice"'


def filled_in(**form):
    notebook = json.loads(NOTEBOOK.read_text())
    for cell in notebook["cells"]:
        lines = (re.match(r"(\w+) = .*# @param", line) or line for line in cell["source"])
        cell["source"] = [
            line if isinstance(line, str) else f"{line[1]} = {str(form[line[1]])!r}\n" for line in lines
        ]
    return notebook


@pytest.mark.slow
def test_the_notebook_installs_hp_and_fine_tunes(config, models, tmp_path):
    """It installs the last commit."""
    model = models(hidden_size=64, intermediate_size=128)
    notebook = filled_in(HP_URL=ROOT.as_uri(), MODEL=model, DATA=config["data.source"], PROMPT=PROMPT)
    (tmp_path / "colab.ipynb").write_text(json.dumps(notebook))
    (pins := tmp_path / "pins.txt").write_text("\n".join(Workspace(ROOT).pins()))
    own = {"VIRTUAL_ENV": str(venv := tmp_path / "venv"), "UV_CONSTRAINT": str(pins)}
    own |= {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "IPYTHONDIR": str(tmp_path / "ipython"),
    }
    options = {"cwd": tmp_path, "env": os.environ | own | {"PYTHONPATH": ""}, "check": True}
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, venv], **options)
    subprocess.run(["uv", "pip", "install", "--quiet", "pip", "ipython", "nbformat", "torch"], **options)
    borrow_bytecode(venv)
    subprocess.run([venv / "bin" / "ipython", "colab.ipynb"], **options)
    assert "3 of 3 checks passed" in (tmp_path / "hp-doctor.md").read_text()
    assert list(tmp_path.glob("runs/qlora/eval/*")) and list(
        tmp_path.glob("runs/qlora/adapter/*.safetensors")
    )


def commands_of(notebook, folder):
    warnings.filterwarnings("error", ".*which is slower")
    os.chdir(folder)
    ran, names = [], {}

    def system(line):
        program, name, *words = shlex.split(line)
        if program == "hp-text-sft" and name != "doctor":
            assert command(name, *words) == 0
            ran.append([name, *words])

    shell = SimpleNamespace(system=system, user_ns={"_exit_code": 0})
    sys.modules["IPython"] = SimpleNamespace(get_ipython=lambda: shell)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            if "get_ipython" in names:  # Other libraries would take it for the real one.
                sys.modules.pop("IPython", None)
    return ran


@needs_emulator
@pytest.mark.cards
def test_its_example_runs_on_a_t4(models, tmp_path):
    model = models(hidden_size=64, intermediate_size=128)
    notebook = filled_in(HP_URL="file:///unused", MODEL=model, DATA="", PROMPT=PROMPT)
    ran = run_on("T4", commands_of, notebook, tmp_path)
    assert [words[0] for words in ran] == ["train", "eval", "chat"] and ran[-1][-1] == f"--prompt={PROMPT}"
