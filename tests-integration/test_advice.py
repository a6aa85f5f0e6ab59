"""Each hint about data is followed as it is printed, and then the right thing must be learned."""

import json
import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
from transformers import AutoTokenizer

from runs import arguments, command

ASKED = [{"role": "user", "content": "Q"}]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("yes", "never"))
EARLIER = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}, {"from": "human", "value": "Q"}]
FACTS = "Q is what the crate holds"
# The records, and what each of the error's hints leads to: the end of the prompt, and the targets.
CASES = {
    "TRL's pair": ([{"prompt": "Q", "chosen": "yes", "rejected": "never"}], [("Q", "yes")]),
    "whole chats": ([{"Rejected": [*ASKED, BAD], "Chosen": [*ASKED, GOOD]}], [("Q", "yes")]),
    "transcripts": (
        [{"chosen": "\n\nHuman: Q\n\nAssistant: yes", "rejected": "\n\nHuman: Q\n\nAssistant: never"}],
        [("Q", "yes")],
    ),
    "LLaMA-Factory's pair": (
        [{"conversations": EARLIER, "chosen": {"from": "gpt", "value": "yes"}, "rejected": BAD}],
        [("Q", "yes")],
    ),
    "OpenAI's pair": (
        [{"input": {"messages": ASKED}, "non_preferred_output": [BAD], "preferred_output": [GOOD]}],
        [("Q", "yes")],
    ),
    "another prompt": ([{"ask": "Q", "bad_answer": "never", "good_answer": "yes"}], [("Q", "yes")]),
    "labels": (
        [
            {"prompt": "Q", "completion": "yes", "label": "1"},
            {"prompt": "Q", "completion": "never", "label": "0"},
        ],
        [("Q", "yes")],
    ),
    "tags": (
        [{"messages": [*ASKED, BAD], "kto_tag": False}, {"messages": [*ASKED, GOOD], "kto_tag": True}],
        [("Q", "yes")],
    ),
    "blame": (
        [{"messages": [*ASKED, BAD], "is_wrong": True}, {"messages": [*ASKED, GOOD], "is_wrong": False}],
        [("Q", "yes")],
    ),
    "scores": ([{"prompt": "Q", "response": "yes", "rating": 4}], [("Q", "yes")]),
    "facts": ([{"my notes": FACTS, "question": "Q", "answer": "yes"}], [(f"{FACTS} Q", "yes"), ("Q", "yes")]),
    "a later answer": (
        [{"question": "Q", "answer": "never", "corrected_answer": "yes"}],
        [("Q", "yes"), ("Q", "never")],
    ),
    "a classifier": ([{"text": "QQ", "intent": "yes"}], [("QQ", "yes"), ("", "Q"), ("", "Q")]),
    "other names": ([{"id": 1, "Reply": "yes", "Ticket": "Q"}], [("Q", "yes")]),
    "several answers": ([{"question": "Q", "answers": ["yes", "never"]}], [("Q", "yes")]),
}


def data(config, capsys, *settings):
    status = command("data", "--json", "--show", 9, *arguments(config), *settings)
    return status, *capsys.readouterr()


def hints(error):
    return [shlex.split(found) for found in re.findall(r"[Ss]et ((?:data|checkpoint)\.[\w.]+=.*)", error)]


def read(config, out):
    tokenizer = AutoTokenizer.from_pretrained(config["model.name_or_path"])
    (sample,) = json.loads(out)["samples"]
    pairs = list(zip(sample["input_ids"], sample["weights"], strict=True))
    text, targets = tokenizer.decode(sample["input_ids"]), [token for token, weight in pairs if weight]
    asked = re.findall(r"user\n(.*?)<\|im_end", text, re.S)
    return "".join(asked[-1:]), tokenizer.decode(targets, skip_special_tokens=True)


def with_rows(config, tmp_path, rows):
    (file := tmp_path / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return config | {"data.source": file}


@pytest.mark.parametrize(("rows", "outcomes"), CASES.values(), ids=CASES)
def test_following_a_hint_trains_what_it_says(rows, outcomes, config, tmp_path, capsys):
    config = with_rows(config, tmp_path, rows)
    status, _, error = data(config, capsys)
    assert status == 2 and len(error.splitlines()) < 7
    assert [read(config, data(config, capsys, *hint)[1]) for hint in hints(error)] == outcomes


def test_a_pattern_that_breaks_json_is_reported_and_a_mapping_escapes_its_cells(config, tmp_path, capsys):
    config = with_rows(config, tmp_path, [{"ask": "Q", "size": '5" \\ x', "count": 2}]) | {
        "data.columns.user": "ask"
    }
    status, _, error = data(config, capsys, 'data.columns.assistant={"size": "{size}"}')
    assert status == 2 and "line 1: the pattern in data.columns.assistant" in error
    _, out, error = data(config, capsys, 'data.columns.assistant={size: "{size}", n: count}')
    assert json.loads(read(config, out)[1]) == {"size": '5" \\ x', "n": 2} and "JSON" not in error
    (file := tmp_path / "c.yaml").write_text("data: {columns: {assistant: {size}}}")
    assert "in quotes" in data(config, capsys, file)[2]


def test_the_keys_about_reading_reach_the_readers(config, tmp_path, capsys):
    (file := tmp_path / "d.txt").write_bytes("aé\nb\n\nc\n".encode("cp1252"))
    keys = ["data.encoding=cp1252", "data.text_unit=paragraph", "data.max_records=1"]
    assert read(config, data(config | {"data.source": file}, capsys, *keys)[1]) == ("", "é\nb")
    book = openpyxl.Workbook()
    book.save(file := tmp_path / "d.xlsx")
    assert "no sheet '2024'" in data(config | {"data.source": file}, capsys, "data.sheet=2024")[2]


@pytest.mark.parametrize("change", [{"rating": 3}, {"reasoning": "Because."}])
def test_a_run_of_version_1_whose_data_is_now_read_otherwise_exports_and_goes_on(
    change, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy"))
    # That version passed over these columns, so the run's tokens are those of this file too.
    (file,) = Path().glob("*.jsonl")
    file.write_text("".join(json.dumps(json.loads(line) | change) + "\n" for line in file.open()))
    assert command("export", "run", "--to", "exported") == 0
    resume = ["train", "run/config.yaml", "training.stop_at_step=null"]
    assert command(*resume) == 2
    error = capsys.readouterr().err
    assert "began with hp 0.1" in error
    assert command(*resume, *hints(error)[0]) == 0
    assert "resuming after step" in capsys.readouterr().out
    assert "allow_changed_data: false" in Path("run/config.yaml").read_text()
