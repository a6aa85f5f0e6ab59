"""hp-convert without a trainer. hp-trainer's test_convert.py has each tool's keys, on checked configs."""

import subprocess
import sys

import pytest
import yaml

from hp_convert import as_yaml, convert, is_of_another_tool

FILES = {
    "TRL": "model_name_or_path: m\ndataset_name: me/set\nlearning_rate: 3e-4\n",
    "Axolotl": "base_model: m\nlearning_rate: 3e-4\ndatasets: [{path: me/set, type: alpaca}]\n",
}


def test_importing_it_loads_no_torch():
    code = "import sys, hp_convert; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("tool", FILES)
def test_the_yaml_holds_the_converted_config(tmp_path, tool):
    (file := tmp_path / "theirs.yaml").write_text(FILES[tool])
    conversion = convert(file)
    written = yaml.safe_load(as_yaml(conversion))
    assert not conversion.errors and written == {"version": 1} | conversion.config
    assert (written["model"]["name_or_path"], written["optimizer"]["lr"]) == ("m", 3e-4)
    assert is_of_another_tool(yaml.safe_load(FILES[tool])) and not is_of_another_tool(written)


def test_every_unknown_key_is_an_error(tmp_path):
    (file := tmp_path / "theirs.yaml").write_text(FILES["TRL"] + "first_unknown: 1\nsecond_unknown: 2\n")
    first, second = convert(file).errors
    assert "first_unknown" in first and "second_unknown" in second
