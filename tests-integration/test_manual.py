"""Each page's blocks, run in order in a folder of their own, with tiny models in place of real ones."""

import json
import math
import os
import re
import shutil
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from pyiceberg import catalog as catalogs
from pyiceberg.utils.config import Config

import hp_monitor.cli
import hp_profiler.cli
from hp_testkit import oracle, vision
from hp_testkit.ranks import run_ranks
from labelled import labelled_rows, write_sheet
from manual import APPS, PAGES, ROOT, blocks_of, commands_in, name_of
from post_training import make_pairs, write
from runs import command

pytestmark = pytest.mark.slow
TOOLS = {"hp-monitor": hp_monitor.cli.main, "hp-profiler": hp_profiler.cli.main}
# Installing, releasing, benchmarks and the quickstarts, which have sessions and tests of their own.
ELSEWHERE = re.compile(r"^(pip|uv|uvx|nox|git|hp-release|--package|--group) |--example ")
RUN = {"output_dir": "runs/b", "model": {"name_or_path": "MODEL"}, "data": {"source": "chats.jsonl"}}


@pytest.fixture(scope="module")
def users_files(models, tmp_path_factory):
    """What the pages speak of. A folder named like a model on the Hub stands in for it."""
    folder, chats = tmp_path_factory.mktemp("user"), oracle.make_chats(40)
    for name in (
        "MODEL",
        "TEACHER",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "meta-llama/Llama-3.1-8B-Instruct",
    ):
        shutil.copytree(models(), folder / name)
    vision.save_tiny_vlm(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    vision.write_mixed_records(folder, video=False)[0].rename(folder / "llava.json")
    for name in ("cat.jpg", "photo.jpg"):
        vision.picture(24, 24).save(folder / name)
    for name in ("chats.jsonl", "support.jsonl"):
        oracle.write_chats(folder / name, chats)
    (folder / "corpus").mkdir()
    write(folder / "corpus" / "part.jsonl", [{"text": str(chat)} for chat in chats])
    write(folder / "pairs.jsonl", make_pairs())
    write(folder / "questions.jsonl", [{"question": f"{n} + {n}?", "answer": 2 * n} for n in range(4)])
    pq.write_table(pa.Table.from_pylist([{"messages": chat} for chat in chats]), folder / "general.parquet")
    (folder / "faq.csv").write_text(
        'Question,Answer\nWhen?,"At 7,\nor 9."\nWhere?,Here.\nWho?,I.\n', "utf-8-sig"
    )
    (folder / "tickets.csv").write_text("subject,body,Our reply\nLate,Where is it?,On its way.\n")
    write_sheet(folder / "tickets_by_team.csv", labelled_rows(60))
    (folder / "choices.csv").write_text("Request,Right team,Wrong team\nIt leaks.,Facilities,IT\n")
    for name in ("run.yaml", "config.yaml"):
        (folder / name).write_text(yaml.safe_dump(RUN))
    return folder


def in_folder(folder, app, words):
    os.chdir(folder)
    return command(*words, app=APPS[app])


def run_app(app, words, ranks=1):
    """The testkit starts the ranks, which is far quicker than torch's launcher."""
    if "--nproc" in words:
        at = words.index("--nproc")
        ranks, words = int(words[at + 1]), words[:at] + words[at + 2 :]
    if ranks == 1:
        assert command(*words, app=APPS[app]) == 0, words
    else:
        assert run_ranks(ranks, in_folder, Path.cwd(), app, words) == [0] * ranks, words


def run_script(script, monkeypatch):
    for program, *words in commands_in(script):
        if program == "export":
            for name, _, value in (word.partition("=") for word in words):
                monkeypatch.setenv(name, value)
            # pyiceberg reads the environment once, as it is imported.
            monkeypatch.setattr(catalogs, "_ENV_CONFIG", Config())
        elif program in TOOLS:
            assert TOOLS[program](words) == 0, words
        elif not ELSEWHERE.search(" ".join([program, *words, ""])):
            model = dict(pairwise(words)).get("--model", ".")
            assert Path(model).is_dir(), f"give {model} a stand-in in users_files"
            assert program in APPS, f"put <!-- not run: WHY --> over the block with {program}"
            if ">" in words:
                with Path(words[-1]).open("w") as file, redirect_stdout(file):
                    run_app(program, words[:-2])
            else:
                run_app(program, words)


def run_config(text, out):
    given = yaml.safe_load(text)
    whole = RUN | {
        key: RUN.get(key, {}) | part if isinstance(part, dict) else part for key, part in given.items()
    }
    Path("block.yaml").write_text(yaml.safe_dump(whole))
    ranks = math.prod(given.get("accelerator", {}).get(f"{axis}_size", 1) for axis in ("tp", "cp", "pp"))
    run_app("hp-text-sft", ["train", "block.yaml", "--out", out], ranks)


@pytest.mark.parametrize(
    "page",
    # test_docs.py runs the packages' examples.
    [p for p in PAGES if ROOT / "packages" not in p.parents and any(block.runs for block in blocks_of(p))],
    ids=name_of,
)
def test_a_pages_blocks_run(page, users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "user"))
    blocks = [block for block in blocks_of(page) if block.runs]
    code = "".join(block.text for block in blocks)
    if "runs/a/" in code:
        run_app("hp-text-sft", ["train", "run.yaml", "--out", "runs/a"])
    if "iceberg://lake" in code:
        with catalogs.load_catalog("lake", uri="sqlite:///catalog.db", warehouse=Path.cwd().as_uri()) as lake:
            lake.create_namespace("sft")
            rows = pq.read_table("general.parquet").append_column("score", [list(range(40))])
            lake.create_table("sft.chats", rows.schema).append(rows)
    for number, (language, text, _) in enumerate(blocks):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(named[1]).write_text(text)
        elif language == "sh":
            run_script(text, monkeypatch)
        elif language == "yaml":
            run_config(text, f"runs/block_{number}")
        elif language == "json":
            Path("block.json").write_text(json.dumps([json.loads(text)]))
            run_app(
                "hp-vlm-sft",
                ["data", "--model", "HuggingFaceTB/SmolVLM-256M-Instruct", "--data", "block.json"],
            )
        else:
            assert language == "python", f"put <!-- not run: WHY --> over the {language} block"
            exec(compile(text, page, "exec"), {"__name__": "example"})
