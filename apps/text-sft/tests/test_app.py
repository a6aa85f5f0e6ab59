import json
import subprocess
import sys
from pathlib import Path

import yaml

import hp_trainer
from hp_text_sft import APP


def test_help_fits_a_screen_and_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hp_text_sft", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "COMMAND --help" in done.stdout
    assert len(done.stdout.splitlines()) <= 24
    assert "hp_trainer.cli" in done.stderr
    assert "torch" not in done.stderr


def test_the_quickstarts_prompt_and_evaluation_data_are_held_out(capsys):
    assert hp_trainer.main(APP, ["init", "--example", "quickstart"]) == 0
    data = yaml.safe_load(capsys.readouterr().out)["data"]
    trained, held_out = (
        {
            json.loads(json.loads(line)["messages"][-1]["content"])["name"]
            for line in Path(data[key]).read_text().splitlines()
        }
        for key in ("source", "eval_source")
    )
    assert trained and held_out and not trained & held_out
    assert not any(name in APP.examples["quickstart"].prompt for name in trained)
