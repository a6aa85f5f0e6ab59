import json
import subprocess
import sys

from hp_vlm_sft import APP


def test_help_imports_no_torch():
    line = [sys.executable, "-X", "importtime", "-m", "hp_vlm_sft", "chat", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--image" in done.stdout and "torch" not in done.stderr


def test_the_quickstart_never_trains_on_what_it_shows():
    folder = APP.examples["quickstart"].folder
    records = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    labels = [json.loads(record["messages"][1]["content"]) for record in records]
    assert {"colour": "blue", "shape": "triangle"} not in labels and {
        "colour": "red",
        "shape": "triangle",
    } in labels
    assert all((folder / record["image"]).is_file() for record in records)
