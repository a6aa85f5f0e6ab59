import re
from pathlib import Path

import pytest

from hp_graph_train.limits import LIMITS
from hp_trainer import support
from hp_trainer.config.reading import validate

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("packages/*/README.md"),
    *ROOT.glob("apps/*/README.md"),
]


@pytest.mark.parametrize(
    "readme", sorted(ROOT.glob("packages/*/README.md")), ids=lambda path: path.parent.name
)
def test_each_packages_example_runs(readme):
    (example,) = re.findall(r"```python\n(.*?)```", readme.read_text(), re.S)
    exec(compile(example, readme, "exec"), {"__name__": "example"})


def test_the_docs_hold_the_support_table():
    assert support.as_markdown() in (ROOT / "docs/parallelism.md").read_text()
    assert support.as_markdown(LIMITS) in (ROOT / "docs/graph.md").read_text()


def test_every_key_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    keys = validate({"model": {"name_or_path": "m"}, "data": {"source": "d"}}).flat()
    assert [key for key in keys if not re.search(rf"`({key}|{key.partition('.')[2]})[`=]", manual)] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for file, heading in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.M)
            assert not heading or heading in [
                re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
            ], page
