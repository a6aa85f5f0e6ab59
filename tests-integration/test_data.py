"""The `data` command, and what a run does with its data."""

import io
import json
import subprocess
import sys
from itertools import groupby

import pyarrow as pa
import pytest
import torch
from pyiceberg import catalog as catalogs
from pyiceberg.utils.config import Config
from transformers import AutoTokenizer

from hp_data import adapt_tokenizer, load_dataset
from hp_testkit import oracle
from runs import arguments, command, train

TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "rain", "arguments": {"city": "Köln"}}}
TOOL_CHAT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "dry"},
    {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."},
]
HERMES_TARGETS = [
    '<tool_call>\n{"name": "rain", "arguments": {"city": "Köln"}}\n</tool_call>',
    "<think>\nIt is dry.\n</think>\n\nNo.",
]


def write_tool_chat(file):
    file.write_text(json.dumps({"messages": TOOL_CHAT, "tools": TOOLS}))
    return file


def targets(tokenizer, ids, weights):
    runs = groupby(zip(ids, weights, strict=True), key=lambda pair: pair[1] > 0)
    return [tokenizer.decode([token for token, _ in run]) for learned, run in runs if learned]


@pytest.mark.slow
def test_json_is_all_that_stdout_gets(config, chats):
    with config["data.source"].open("a") as file:
        file.write("not JSON\n")
    words = ["data", "--json", "--show", "2", *arguments(config), "data.on_error=skip"]
    done = subprocess.run([sys.executable, "-m", "hp_text_sft", *words], capture_output=True, text=True)
    found, documents = json.loads(done.stdout), oracle.as_documents(chats)
    assert (done.returncode, found["records"], found["dropped"], found["cut"]) == (0, 12, 1, 0)
    assert found["tokens"] == sum(len(ids) for ids, _, _ in documents)
    assert found["supervised_tokens"] == sum((weights > 0).sum() for _, weights, _ in documents)
    assert found["samples"] == [
        {"record": record, "input_ids": ids.tolist(), "weights": weights.tolist()}
        for record, (ids, weights, _) in enumerate(documents[:2])
    ]
    assert "1 record was skipped" in done.stderr
    assert not config["output_dir"].exists()


def test_the_text_report_counts_warns_and_brackets_the_targets(config, chats, capsys):
    oracle.write_chats(config["data.source"], [*chats, chats[0]])
    assert command("data", "--show", 1, *arguments(config)) == 0
    printed = capsys.readouterr().out
    assert "chats.jsonl: 12 records, shape messages" in printed
    assert "1 record repeats an earlier one" in printed
    assert "sample lengths: median" in printed
    assert f"<|im_start|>assistant\n[[{chats[0][1]['content']}<|im_end|>]]" in printed
    assert (printed.count("\n--- "), "\x1b" in printed) == (1, False)


def test_a_terminal_gets_colour_and_escapes_for_what_it_cannot_show(config, monkeypatch):
    config["data.source"].write_text('{"prompt": "q", "completion": "\\u732b"}')
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert command("data", *arguments(config)) == 0
    assert b"\x1b[32m\\u732b<|im_end|>\x1b[0m" in terminal.buffer.getvalue()


def test_a_bad_record_exits_2_with_its_place(config, capsys):
    write_tool_chat(config["data.source"])
    assert command("data", "--json", *arguments(config)) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "chats.jsonl, line 1: the chat template drops the tool call" in printed.err


def test_check_dataset_gives_the_commands_report_before_training(config, capsys):
    command("data", *arguments(config))
    report = capsys.readouterr().out
    train(config | {"debug.check_dataset": "info", "training.train_iters": 1})
    assert "[[" in report
    assert report in capsys.readouterr().out.partition("step 1/1")[0]


def test_each_source_has_its_own_training_and_evaluation_loss(config, tmp_path):
    parts = {
        name: oracle.make_chats(count, seed=count) for name, count in zip("abcd", range(2, 6), strict=True)
    }
    a, b, c, d = ({"source": str(oracle.write_chats(tmp_path / f"{n}.jsonl", p))} for n, p in parts.items())
    train(config | {"data.source": [a, b], "data.eval_source": [c | {"name": "unseen"}, d, a]})
    model, (before, first) = (
        oracle.load(config["model.name_or_path"]),
        oracle.read_metrics(config["output_dir"]),
    )
    with torch.no_grad():
        loss = {name: float(oracle.mean_loss(model, oracle.as_documents(p))) for name, p in parts.items()}
    found = [
        first["training/loss/a"],
        first["training/loss/b"],
        before["eval/loss/unseen"],
        before["eval/loss/d"],
    ]
    assert found == pytest.approx([loss[name] for name in "abcd"], rel=1e-5)
    assert "eval/loss/a" not in before  # It is trained on.


def test_a_run_lists_the_records_that_it_held_out(config, chats):
    train(config | {"data.eval_fraction": 0.3})
    listed = list(map(json.loads, (config["output_dir"] / "held_out.jsonl").read_text().splitlines()))
    assert [(entry["file"], entry["line"] - entry["record"]) for entry in listed] == [
        (str(config["data.source"]), 1)
    ] * 3
    held = oracle.as_documents([chats[entry["record"]] for entry in listed])
    lines = oracle.read_metrics(config["output_dir"])
    with torch.no_grad():
        loss = float(oracle.mean_loss(oracle.load(config["model.name_or_path"]), held))
    assert lines[0]["eval/loss"] == pytest.approx(loss, rel=1e-5)
    everything = sum(len(ids) for ids, _, _ in oracle.as_documents(chats))
    assert lines[-1]["data/consumed_tokens"] == everything - sum(len(ids) for ids, _, _ in held)


def test_a_hermes_export_renders_the_trained_tokens_in_plain_transformers(config, capsys):
    write_tool_chat(config["data.source"])
    config |= {"data.tool_format": "hermes"}
    command("data", "--json", "--show", 1, *arguments(config))
    (sample,) = json.loads(capsys.readouterr().out)["samples"]
    train(config)
    tokenizer = AutoTokenizer.from_pretrained(config["output_dir"] / "model")
    assert tokenizer.apply_chat_template(TOOL_CHAT, tools=TOOLS)["input_ids"] == sample["input_ids"]
    assert oracle.read_metrics(config["output_dir"])[0]["data/step_tokens"] == len(sample["input_ids"])
    found = targets(tokenizer, sample["input_ids"], sample["weights"])
    assert found == [text + "<|im_end|>" for text in HERMES_TARGETS]


def test_an_iceberg_run_equals_the_files_across_a_stop_and_an_append(config, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__WAREHOUSE", tmp_path.as_uri())
    # pyiceberg reads the environment once, as it is imported.
    monkeypatch.setattr(catalogs, "_ENV_CONFIG", Config())
    config |= {"data.shuffle": True, "training.epochs": 2}
    from_table = config | {"data.source": "iceberg://lake/sft.chats", "output_dir": tmp_path / "table"}
    rows = pa.Table.from_pylist([{"messages": chat} for chat in chats + oracle.make_chats(4, seed=1)])
    with catalogs.load_catalog("lake") as catalog:
        catalog.create_namespace("sft")
        table = catalog.create_table("sft.chats", rows.schema)
        table.append(rows[:4])
        table.append(rows[4:11])
        assert train(from_table | {"training.stop_at_step": 2}).step == 2
        table.append(rows[11:])
    # The resume must read the table again, as it would on another machine.
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "another cache"))
    train(from_table)
    train(config)
    found, expected = (oracle.read_run(flat["output_dir"]) for flat in (from_table, config))
    assert (len(found.losses), found.losses, found.norms) == (6, expected.losses, expected.norms)
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_real_tokenizers_learn_the_assistant_turns(name, end, chats, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats[0].insert(0, {"role": "system", "content": "Be brief."})
    chats[2][0]["content"] += f" {end} and on"
    chats[3][1]["content"] = f"Köln 🙂\n\n{end} twice.\n"
    dataset = load_dataset(str(oracle.write_chats(tmp_path / "plain.jsonl", chats)), tokenizer)
    for chat, sample in zip(chats, dataset.corpus.samples(dataset.records), strict=True):
        ids, theirs = sample.input_ids.tolist(), tokenizer.apply_chat_template(chat)["input_ids"]
        # An end token that a record only spells stays text.
        spelled, end_id = sum(end in turn["content"] for turn in chat), tokenizer.convert_tokens_to_ids(end)
        assert tokenizer.decode(ids) == tokenizer.decode(theirs) and (spelled or ids == theirs)
        assert ids.count(end_id) == theirs.count(end_id) - spelled
        expected = [turn["content"] + end for turn in chat if turn["role"] == "assistant"]
        assert targets(tokenizer, sample.input_ids, sample.weights) == expected

    adapt_tokenizer(tokenizer, tool_format="hermes")
    (sample,) = load_dataset(str(write_tool_chat(tmp_path / "tools.jsonl")), tokenizer).corpus.samples([0])
    assert targets(tokenizer, sample.input_ids, sample.weights) == [text + end for text in HERMES_TARGETS]
