import os
import stat
import subprocess
import sys

import pytest

import hp_base
from hp_base import InputError


def test_importing_it_loads_no_other_package():
    code = "import sys, hp_base; print({'torch', 'numpy', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    hp_base.write_atomically(file := tmp_path / "notes", "first", hp_base.PRIVATE)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        hp_base.write_atomically(file, "second")
    assert file.read_text() == "first" and stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_write_leaves_the_target_of_a_link(tmp_path):
    (theirs := tmp_path / "theirs").write_text("kept")
    (link := tmp_path / "link").symlink_to(theirs)
    hp_base.write_atomically(link, "new")
    assert (theirs.read_text(), link.read_text()) == ("kept", "new")


def test_digests_are_those_that_runs_have_stored():
    assert hp_base.digest({"b": 1, "a": [None]}) == "ba22878bdd35d8a5"


def test_messages_hold_no_secret_and_no_control_character():
    said = hp_base.labelled("error", "https://me:pw@host/a?token=1 \x1b[2J\nRetry.")
    assert said == "error: https://host/a \\x1b[2J\n       Retry."


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("raise SystemExit(3)", r"calls exit\(3\)"),
        ("g = 1", "has no attribute 'f'"),
        ("f = 1", "cannot be called"),
    ],
)
def test_a_function_that_does_not_load_is_named_with_the_cause(tmp_path, text, cause):
    (file := tmp_path / "mine.py").write_text(text)
    with pytest.raises(InputError, match=f"the reward .*mine.py:f.*{cause}"):
        hp_base.load_function(f"{file}:f", "the reward")


def test_an_edited_file_is_loaded_anew(tmp_path):
    for value in (1, 2):
        (file := tmp_path / "mine.py").write_text(f"def f(): return {value}")
        assert hp_base.load_function(f"{file}:f", "the reward")() == value
