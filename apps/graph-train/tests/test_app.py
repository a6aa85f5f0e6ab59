import json
import subprocess
import sys

from hp_graph_train import APP


def test_help_imports_no_torch():
    line = [sys.executable, "-X", "importtime", "-m", "hp_graph_train", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "hp-graph-train train" in done.stdout and "torch" not in done.stderr


def test_the_quickstarts_date_is_held_out():
    lines = (APP.examples["quickstart"].folder / "train.jsonl").read_text().splitlines()
    years = {json.loads(line)["answer"][:4] for line in lines}
    assert len(years) > 10 and not any(year in APP.examples["quickstart"].prompt for year in years)
