"""`chat --tools`, on a model that answers `4?` with a call of `double`, and its result with `It is 8.`"""

import io
import json

import pytest

from hp_sampling import Call, Reply
from runs import command
from served import DOUBLE

FUNCTIONS = '''
from os.path import join

def _helper(x):
    return 2 * x

async def double(x: int) -> int:
    """Double a number.

    Args:
        x: The number.
    """
    print("doubling", x)
    return _helper(x)
'''
CALL = 'Wait.\n<tool_call>\n{"name": "double", "arguments": {"x": 4}}\n</tool_call>\n'


@pytest.fixture
def functions(tmp_path):
    (file := tmp_path / "tools.py").write_text(FUNCTIONS)
    return file


def test_functions_are_run_and_their_results_answered(taught, functions, capsys):
    assert command("chat", taught, "--tools", functions, "--prompt", "4?") == 0
    out, err = capsys.readouterr()
    assert out == CALL + "It is 8.\n" and "doubling 4\ndouble returned: 8\n" in err


def test_with_schemas_calls_are_printed_and_the_user_types_each_result(taught, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "tools.json").write_text(json.dumps([DOUBLE["function"]]), "utf-8-sig")
    assert command("chat", taught, "--tools", file, "--prompt", "4?") == 0
    assert capsys.readouterr().out == CALL
    monkeypatch.setattr("sys.stdin", io.StringIO("4?\n8\n"))
    assert command("chat", taught, "--tools", file) == 0
    assert capsys.readouterr().out == CALL + "It is 8.\n"


def test_a_model_that_only_calls_is_stopped(taught, functions, monkeypatch, capsys):
    reply = Reply(calls=(Call("double", {"x": 1}),))
    monkeypatch.setattr("hp_trainer.inference.generator.Generator.answer", lambda *_, **__: reply)
    assert command("chat", taught, "--tools", f"{functions}:double", "--prompt", "4?") == 0
    assert (err := capsys.readouterr().err).count("doubling") == 7 and "after 8 turns" in err


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", "[", "is not JSON"),
        ("a.json", "[]", "holds no tool"),
        ("a.json", '[{"description": "d"}]', "has no name"),
        ("a.py", "def f(x): pass", "the tool f has no schema"),
        ("a.py", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_bad_file_is_one_error(taught, tmp_path, capsys, name, text, words):
    (tmp_path / name).write_text(text)
    assert command("chat", taught, "--tools", tmp_path / name, "--prompt", "a") == 2
    assert words in capsys.readouterr().err


def test_a_template_without_tools_is_refused_with_advice_that_works(models, functions, capsys):
    words = (
        "chat",
        models(),
        "--tools",
        functions,
        "--prompt",
        "a",
        "--max-new-tokens",
        1,
        "data.max_seq_len=2000",
    )
    assert command(*words) == 2 and "data.tool_format=hermes" in capsys.readouterr().err
    assert command(*words, "data.tool_format=hermes") == 0
