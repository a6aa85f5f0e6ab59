import zipfile

import pytest

BASE, MIDDLE, TOP = "packages/hp-base", "packages/hp-middle", "apps/hp-top"


def note(repo, folder, text="- Faster."):
    repo.replace(f"{folder}/CHANGELOG.md", "# Changes\n", f"# Changes\n\n## Unreleased\n\n{text}\n")


def test_a_minor_bump_moves_the_ranges_that_would_leave_it_out(repo):
    note(repo, BASE)
    note(repo, TOP, "- Its own.")
    repo.replace(f"{MIDDLE}/pyproject.toml", '~=0.1.0"]', '~=0.1.0", "hp-base-two~=0.1.0"]')
    repo.replace(f"{MIDDLE}/src/hp_middle/__init__.py", "hp_base", "hp_base, hp_base_two")
    repo.commit()
    planned = repo.run("bump", "hp-base", "minor", "--dry-run")
    assert '+version = "0.2.0"' in planned and repo.git("status", "--porcelain") == ""

    assert repo.run("bump", "hp-base", "minor") == planned
    assert '["hp-base~=0.2.0", "hp-base-two~=0.1.0"]' in repo.read(f"{MIDDLE}/pyproject.toml")
    assert '"hp-base[fast]~=0.2.0"' in repo.read(f"{TOP}/pyproject.toml")
    for folder, top in {
        BASE: "## 0.2.0\n\n- Faster.",
        MIDDLE: "## Unreleased\n\n### Needs\n\n- hp-base 0.2.0",
        TOP: "## Unreleased\n\n- Its own.\n\n### Needs\n\n- hp-base 0.2.0",
    }.items():
        assert repo.read(f"{folder}/CHANGELOG.md") == f"# Changes\n\n{top}\n\n## 0.1.0\n\n- First.\n"
    assert repo.run("check") == ""
    repo.run("bump", "hp-middle", "minor")
    assert "- Its own.\n\n### Needs\n\n- hp-base 0.2.0\n- hp-middle 0.2.0\n\n## 0.1.0" in repo.read(
        f"{TOP}/CHANGELOG.md"
    )


def test_a_patch_leaves_the_siblings_alone(repo):
    note(repo, BASE)
    repo.run("bump", "hp-base", "patch")
    assert 'version = "0.1.1"' in repo.read(f"{BASE}/pyproject.toml")
    assert repo.git("diff", "--name-only").split() == [f"{BASE}/CHANGELOG.md", f"{BASE}/pyproject.toml"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("bump", "hp-base", "minor"), "nothing under `## Unreleased`"),
        (("bump", "hp-base", "0.1.0"), "no version after 0.1.0"),
        (("bump", "hp-base", "big"), "no version after 0.1.0"),
        (("bump", "hp-none", "minor"), "no package 'hp-none'"),
        (("tag", "hp-middle"), "Tag hp-base first"),
        (("build", "hp-base-v0.2.0"), "is at 0.1.0, not 0.2.0"),
    ],
)
def test_bad_input_changes_nothing(words, said, repo):
    assert said in repo.run(*words, status=2)
    assert repo.git("status", "--porcelain") + repo.git("tag") == ""


def test_a_tag_holds_the_versions_notes_and_is_made_once(repo):
    assert "Would tag hp-base-v0.1.0" in repo.run("tag", "hp-base", "--dry-run")
    assert repo.git("tag") == ""
    repo.run("tag", "hp-base")
    assert repo.git("tag", "--format=%(refname:short) %(contents:body)").strip() == "hp-base-v0.1.0 - First."
    assert "exists" in repo.run("tag", "hp-base", status=2)
    repo.run("tag", "hp-middle")


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        (f"{BASE}/src/hp_base/__init__.py", "os", "sys", "has changed since hp-base-v0.1.0"),
        (f"{MIDDLE}/pyproject.toml", "~=0.1.0", "~=0.2.0", "does not admit"),
        (f"{MIDDLE}/CHANGELOG.md", "## 0.1.0", "## Unreleased\n- More.\n## 0.1.0", "Bump it first"),
    ],
)
def test_what_users_would_not_get_as_tested_is_not_tagged(file, old, new, said, repo):
    repo.run("tag", "hp-base")
    repo.replace(file, old, new)
    assert "not committed" in repo.run("tag", "hp-middle", status=2)
    repo.commit()
    assert said in repo.run("tag", "hp-middle", status=2)


def test_a_tag_builds_its_package_alone_unless_siblings_are_asked_for(repo):
    dist = repo.root / "dist"
    assert "uv build" in repo.run("build", "hp-middle", "--dry-run") and not dist.exists()
    repo.run("build", "hp-middle-v0.1.0")
    wheel, sdist = sorted(dist.glob("hp*"))
    assert sdist.name == "hp_middle-0.1.0.tar.gz"
    with zipfile.ZipFile(wheel) as archive:
        assert b"Requires-Dist: hp-base~=0.1.0" in archive.read("hp_middle-0.1.0.dist-info/METADATA")
    repo.run("build", "hp-top", "--siblings")
    assert {file.name.partition("-")[0] for file in dist.glob("*.whl")} == {"hp_base", "hp_middle", "hp_top"}
