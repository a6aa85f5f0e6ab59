import json

import pytest

BASE, MIDDLE, TOP = "packages/hp-base", "packages/hp-middle", "apps/hp-top"
ALL = ["hp-base", "hp-base-two", "hp-middle", "hp-top"]


def test_a_sound_workspace_passes(repo):
    assert repo.run("check") == ""


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        (f"{MIDDLE}/pyproject.toml", "~=0.1.0", "~=0.2.0", "does not admit hp-base 0.1.0"),
        (f"{MIDDLE}/pyproject.toml", "~=0.1.0", "", "has no range"),
        (f"{TOP}/pyproject.toml", "[fast]~=0.1.0", "[fast]>0.1", "does not admit hp-base 0.1.0"),
        (f"{TOP}/pyproject.toml", "[fast]", "[quick]", "the extra quick"),
        (f"{MIDDLE}/src/hp_middle/__init__.py", "from . ", "def f():\n from yaml.x ", "imports pyyaml"),
        (f"{MIDDLE}/src/hp_middle/__init__.py", "import hp_base", "", "hp-base is never imported"),
        (f"{BASE}/src/hp_base/__init__.py", "numpy", "sys", "numpy is never imported"),
        (
            f"{BASE}/pyproject.toml",
            "[build",
            "[tool.hp-release.not-imported]\nnumpy=''\n[build",
            "is imported",
        ),
        (f"{BASE}/LICENSE", "A", "Another", "LICENSE is not the root's"),
        (f"{BASE}/CHANGELOG.md", "- First.", "", "says nothing under `## 0.1.0`"),
    ],
)
def test_each_fault_is_named(file, old, new, said, repo):
    repo.replace(file, old, new)
    (line,) = repo.run("check", status=1).splitlines()
    assert line.startswith(file.split("/")[1] + ": ") and said in line


def test_a_dependency_that_another_library_imports_can_be_explained(repo):
    repo.replace(f"{BASE}/src/hp_base/__init__.py", "numpy", "sys")
    repo.replace(f"{BASE}/pyproject.toml", "[build", '[tool.hp-release.not-imported]\nnumpy = "why"\n[build')
    assert repo.run("check") == ""


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (f"{BASE}/src/hp_base/néw.py", ["hp-base", "hp-middle", "hp-top"]),
        ("packages/hp-base-two/src/hp_base_two/new.py", ["hp-base-two"]),
        (f"{MIDDLE}/src/hp_middle/__init__.py", ["hp-middle", "hp-top"]),
        (f"{BASE}/tests/test_new.py", ["hp-base"]),
        ("docs/page.md", []),
        ("pyproject.toml", ALL),
        ("tools/testkit/new.py", ALL),
    ],
)
def test_a_change_affects_its_package_and_those_above(file, expected, repo):
    repo.write(file, "# changed\n")
    assert repo.run("affected", "--since", "HEAD").split() == expected
    repo.commit()
    assert json.loads(repo.run("affected", "--since", "HEAD~", "--json")) == expected


def test_a_moved_file_affects_both_ends_and_the_other_branchs_work_neither(repo):
    repo.git("branch", "work")
    repo.write("pyproject.toml", "")
    repo.commit()
    repo.git("switch", "work")
    repo.git("mv", "packages/hp-base-two/src/hp_base_two/__init__.py", f"{TOP}/src/hp_top/moved.py")
    assert repo.run("affected", "--since", "main").split() == ["hp-base-two", "hp-top"]
    assert repo.run("affected").split() == ALL
    assert "nowhere" in repo.run("affected", "--since", "nowhere", status=2)
