"""What can be checked of the manual without running it; test_manual.py runs it."""

import json
import pkgutil
import re
import runpy
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import pytest
import yaml

import hp_data
import hp_sampling
import hp_trainer
from hp_graph_train.config import Graph
from hp_graph_train.limits import LIMITS
from hp_trainer.config.reading import parse_override, validate
from hp_trainer.config.schema import Config
from hp_trainer.config.values import keys_of
from manual import APPS, PAGES, ROOT, blocks_of, commands_in, name_of
from runs import command

reference = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/config_reference.py")))


@pytest.mark.parametrize(
    "readme", sorted(ROOT.glob("packages/*/README.md")), ids=lambda path: path.parent.name
)
def test_each_packages_examples_run(readme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", readme.read_text(), re.S)
    assert examples
    for example in examples:
        exec(compile(example, readme, "exec"), {"__name__": "example"})


def test_the_docs_hold_the_support_table():
    assert reference.support_table() in (ROOT / "docs/parallelism.md").read_text()
    assert reference.support_table(LIMITS) in (ROOT / "docs/graph.md").read_text()


def test_the_config_page_is_what_the_code_prints():
    stale = "run python tools/config_reference.py > docs/config.md"
    assert (ROOT / "docs/config.md").read_text("utf-8") == reference.page(), stale
    assert reference.table_of("graph", Graph) in (ROOT / "docs/graph.md").read_text("utf-8")
    for name, page in {"preference": "preferences", "distill": "distillation", "grpo": "grpo"}.items():
        section = type(APPS["hp-post-train"].schema.model_fields[name].default)
        assert reference.table_of(name, section) in (ROOT / f"docs/{page}.md").read_text("utf-8")


def test_the_keys_and_files_that_pages_name_exist():
    keys = {key for key, *_ in keys_of(Config)}
    for page in PAGES:
        text = page.read_text("utf-8")
        named = re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.[a-z_.]+)[`=]", text)
        files = ("json", "jsonl", "safetensors", "gguf", "py")
        assert [key for key in named if key not in keys and not key.endswith(files)] == [], page
        for file in re.findall(r"`(hp_\w+/[\w/.]*)`", text):
            assert list(ROOT.glob(f"*/*/src/{file}")), (page, file)


def test_the_names_that_pages_show_import():
    """A name in a README's table is its package's, and a class on the Python page is public."""
    names = set()
    for page in PAGES:
        text = page.read_text("utf-8")
        names |= set(re.findall(r"`(hp_[a-z_]+(?:\.\w+)+)[`(]", text))
        if page.parent.parent.name == "packages":
            cells = re.findall(
                r"^\| (`.*?) \|", "".join(re.findall(r"^\| names? \|(?s:.*?)\n\n", text, re.M)), re.M
            )
            own = page.parent.name.replace("-", "_")
            names |= {f"{own}.{name}" for cell in cells for name in re.findall(r"`([\w.]+)[`(]", cell)}
    for name in names:
        pkgutil.resolve_name(name)
    public = {name for package in (hp_trainer, hp_data, hp_sampling) for name in package.__all__}
    classes = set(re.findall(r"`([A-Z][a-z]\w+)[`(.]", (ROOT / "docs/python.md").read_text("utf-8")))
    assert len(names) > 50 and classes - public == set()


def test_the_index_lists_every_page_and_the_readme_every_guide():
    readme, index = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/README.md"))
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"({page})" not in index] == ["README.md"]
    assert [page for page in pages if "/" in page and f"(docs/{page})" not in readme] == []


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=name_of)
def test_every_block_parses_and_its_flags_and_keys_exist(page, capsys):
    for name in re.findall(
        r"^\| `(\w+)", (ROOT / "docs/commands.md").read_text("utf-8").partition("\n## ")[0], re.M
    ):
        command(name, "--help")
    usage, least = capsys.readouterr().out.replace("]", " ").replace("[", " ").split(), {"source": "d"}
    for language, text, _ in blocks_of(page):
        if language == "python":
            compile(text, page, "exec")
        elif language == "json":
            json.loads(text)
        elif language == "yaml":
            list(yaml.safe_load_all(text))
        elif language == "sh":
            subprocess.run(["bash", "-n"], input=text, text=True, check=True)
            for words in commands_in(text):
                # The app may follow a launcher.
                if at := next((at for at, word in enumerate(words, 1) if word.replace("_", "-") in APPS), 0):
                    if {"--package", "install", "hp-release"} & set(words[:at]):
                        continue  # there it names a package
                    own = words[at:]
                    assert {*own[:1], *(word for word in own if word.startswith("--"))} <= set(usage), words
                    schema = APPS[words[at - 1].replace("_", "-")].schema
                    own = [w.partition(",")[0] if at == "--try" else w for at, w in pairwise(["", *own])]
                    settings = [parse_override(word, schema) for word in own if re.match(r"[\w.]+=", word)]
                    validate({"model": {"name_or_path": "m"}, "data": least}, settings, schema)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, heading in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
            if not heading:
                assert (page.parent / file).exists(), (page, file)
                continue
            titles = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                page,
                heading,
            )
