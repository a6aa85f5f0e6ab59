import itertools
import json
import os
import shutil
from contextlib import suppress

import pytest

from hp_models import ModelError, OutputFolder

INDEX = "model.safetensors.index.json"
SHARDED = {
    "config.json": "old",
    "a.safetensors": "a",
    "b.safetensors": "b",
    "templates/tool.jinja": "t",
    INDEX: json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}),
}
SINGLE = {"config.json": "new", "model.safetensors": "whole"}
MINE = {"README.md": "mine", ".git/HEAD": "mine", "c.safetensors": "mine"}


class Killed(BaseException):
    pass


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def listed(folder):
    return OutputFolder(folder, folder / ".manifest")


def write(output, files):
    with output.writing() as draft:
        fill(draft, files)


def content(folder):
    files = {str(f.relative_to(folder)): f.read_text() for f in folder.rglob("*") if f.is_file()}
    return {name: text for name, text in files.items() if ".draft" not in name and name != ".manifest"}


def test_a_copy_behind_a_link_loses_its_stale_files_and_keeps_the_users(tmp_path):
    write(listed(tmp_path / "first"), SHARDED)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=os.link)
    fill(copy, MINE)
    (tmp_path / "link").symlink_to(copy)
    write(listed(tmp_path / "link"), SINGLE)
    assert content(copy) == SINGLE | MINE and not (copy / "templates").exists()
    assert content(tmp_path / "first") == SHARDED and (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("name", ["config.json", "a.safetensors", "templates"])
def test_a_file_in_the_way_is_refused_until_it_is_moved(name, tmp_path):
    write(listed(folder := tmp_path / "out"), SINGLE)
    fill(folder, {name: "own"})
    with pytest.raises(ModelError, match=f"since: {name}"):
        write(listed(folder), SHARDED)
    assert content(folder) == SINGLE | {name: "own"} and not list(folder.glob("*.draft"))
    (folder / name).rename(folder / "moved")
    write(listed(folder), SHARDED)
    assert content(folder) == SHARDED | {"moved": "own"}


@pytest.mark.parametrize("name", ["README.md", "adapter/README.md"])
def test_a_card_is_replaced_until_it_is_edited_and_is_never_in_the_way(name, tmp_path):
    for text in ("first", "second"):
        write(listed(tmp_path), SINGLE | {name: text})
    assert content(tmp_path) == SINGLE | {name: "second"}
    fill(tmp_path, {name: "edited"})
    for files in (SHARDED, SINGLE):
        write(listed(tmp_path), files | {name: "third"})
        assert content(tmp_path) == files | {name: "edited"}


def test_a_card_that_is_edited_after_a_kill_outlasts_the_recovery(tmp_path, monkeypatch):
    def killed(*_):
        raise Killed

    write(listed(tmp_path), SHARDED | {"README.md": "first"})
    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(OutputFolder, "_replace", killed)
        write(listed(tmp_path), SINGLE | {"README.md": "second"})
    fill(tmp_path, {"README.md": "edited"})
    listed(tmp_path).recover()
    assert content(tmp_path) == SINGLE | {"README.md": "edited"}


def test_without_a_manifest_files_are_known_by_name_and_a_changed_config_is_kept(tmp_path):
    fill(tmp_path, SHARDED | MINE)
    write(OutputFolder(tmp_path, assumed=()), SINGLE)
    assert content(tmp_path) == SINGLE | MINE | {"config.json.orig": "old", "templates/tool.jinja": "t"}


@pytest.mark.parametrize(
    ("old", "may_be_absent"), [(SHARDED, True), (SINGLE | {"model.safetensors": ""}, False)]
)
def test_a_kill_at_any_moment_leaves_no_mixture_and_is_recovered_from(
    old, may_be_absent, tmp_path, monkeypatch
):
    def dying(function):
        def call(*arguments, **options):
            if next(calls) >= moment:
                raise Killed
            return function(*arguments, **options)

        return call

    for moment in itertools.count():
        write(listed(folder := tmp_path / str(moment)), old)
        fill(folder, MINE)
        calls = itertools.count()
        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("replace", "rename", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            write(listed(folder), SINGLE)
        found = content(folder)
        assert found.items() >= MINE.items()
        assert found in (old | MINE, SINGLE | MINE) or (may_be_absent and "config.json" not in found)
        listed(folder).recover()
        assert content(folder) in (old | MINE, SINGLE | MINE)
        write(listed(folder), SHARDED)
        assert content(folder) == SHARDED | MINE and not list(folder.glob("*.draft"))
        if next(calls) <= moment:
            break
    assert moment > 5
