"""The Scorer, with functions that behave and functions that do not."""

import asyncio
import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hp_sampling import Scorer, ScoringError

COLUMNS, PLACES = {"completions": ["a", "", "c"]}, ["line 1", "line 2", "line 3"]


def in_a_notebook(work):
    async def cell():
        return work()

    return asyncio.run(cell())


def on_a_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def directly(work):
    return work()


def test_functions_load_by_name_and_async_ones_run_together(tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("def two(completions, **_): return [2] * len(completions)")
    (tmp_path / "mine.py").write_text(
        "import asyncio, beside\nmet = asyncio.Barrier(2)\n"
        "async def first(level, **_):\n await asyncio.wait_for(met.wait(), 5); return level\n"
        "async def second(**_):\n await asyncio.wait_for(met.wait(), 5); return [None, True]\n"
    )
    monkeypatch.chdir(tmp_path)
    scorer = Scorer(["mine.py:first", f"{tmp_path}/mine.py:second", "beside:two", lambda **_: torch.ones(2)])
    expected = {"first": [3, 4], "second": [None, 1], "two": [2, 2], "<lambda>": [1, 1]}
    for where in (in_a_notebook, directly, in_a_notebook):
        assert where(lambda: scorer({"completions": ["a", "b"], "level": [3, 4]})) == expected


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda completions, **_: [1 / len(c) for c in completions], "raised ZeroDivisionError on line 2"),
        (lambda **_: [1.0], "1 scores for the 3 completions from line 1 to line 3"),
        (lambda **_: [1, 1, float("nan")], "NaN for line 3"),
        (lambda **_: [1, "1", 1], "'1' for line 2"),
        (lambda **_: 0.5, "a float"),
        (lambda **_: [1, -sys.float_info.max, 1], "too large to average .* for line 2"),
        (lambda **_: [7**9000, 1, 1], "too large to average .* for line 1"),
        (lambda completions, **_: [len(c) or sys.exit() for c in completions], r"exit\(None\) on line 2"),
        (lambda **_: os._exit(0), r"called exit\(0\)"),
    ],
)
def test_a_faulty_function_is_named_with_the_record(function, said):
    real = os._exit
    with pytest.raises(ScoringError, match=f"<lambda> .*{said}"):
        Scorer([function])(COLUMNS, PLACES)
    assert os._exit is real


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["exact"], "Did you mean exact_match"),
        (["missing.py:f"], "FileNotFoundError"),
        (["math:pi"], "cannot be called"),
        (["chrf", "hp_sampling:chrf"], "two scoring functions"),
        ([lambda completions: []], r"\*\*kwargs"),
    ],
)
def test_a_function_that_cannot_serve_is_refused(names, said):
    with pytest.raises(ScoringError, match=said):
        Scorer(names).check_arguments(["completions", "references"])


async def patient(**_):
    await asyncio.sleep(60)


async def exits_in_a_task(completions, **_):
    async def one(text):
        return len(text) or sys.exit(3)

    return await asyncio.gather(*map(one, completions))


async def cancels_itself(**_):
    raise asyncio.CancelledError


@pytest.mark.parametrize("where", [directly, in_a_notebook])
@pytest.mark.parametrize(
    ("function", "said"),
    [(exits_in_a_task, r"called exit\(3\) on line 2"), (cancels_itself, "raised Cancel")],
)
def test_an_async_failure_does_not_wait_for_the_other_functions(function, said, where):
    began = time.monotonic()
    with pytest.raises(ScoringError, match=f"{function.__name__} {said}"):
        where(lambda: Scorer([patient, function])(COLUMNS, PLACES))
    assert time.monotonic() - began < 20


@pytest.mark.parametrize("culprit", [None, 0, 301, 511])
@pytest.mark.parametrize("by_index", [False, True])
def test_a_failing_function_is_called_again_at_most_twice(culprit, by_index):
    sizes, texts = [], [f"answer {at}" for at in range(512)]

    def judge(completions, **_):
        sizes.append(len(completions))
        for one in range(len(completions)) if by_index else completions:
            if (completions[one] if by_index else one) == f"answer {culprit}":
                raise KeyError("verdict")
        if len(completions) > 1:
            raise ConnectionError("too large a request")
        return [1]

    where = "the 512 completions" if culprit is None else rf"completions\[{culprit}\]:"
    with pytest.raises(ScoringError, match=f"judge raised \\w+ on {where}"):
        Scorer([judge, lambda **_: sizes.append("later")])({"completions": texts})
    assert sizes in ([512, 1], [512, 1, 1])


def sleeps(**_):
    threading.Event().wait()


def backtracks(**_):
    return [re.fullmatch("(x+x+)+y", "x" * 200)]


async def backtracks_in_a_loop(**_):
    return backtracks()


def swallows_everything(completions, **_):
    try:
        signal.alarm(0)
        time.sleep(60)
    except BaseException:
        return [0] * len(completions)


def spins(**_):
    while True:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("function", "where"),
    [
        *((one, directly) for one in (sleeps, patient, backtracks, swallows_everything)),
        pytest.param(backtracks_in_a_loop, directly, marks=pytest.mark.slow),
        (patient, in_a_notebook),
        (spins, on_a_thread),
    ],
)
def test_a_function_that_hangs_is_named_after_the_timeout(function, where):
    handler, began = signal.getsignal(signal.SIGVTALRM), time.monotonic()
    with pytest.raises(ScoringError, match=f"function {function.__name__} stalled .*timeout_seconds=0.2"):
        where(lambda: Scorer(["json_valid", function], timeout_seconds=0.2)(COLUMNS, PLACES))
    assert time.monotonic() - began < 30
    assert signal.getsignal(signal.SIGVTALRM) == handler and signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.parametrize("where", [directly, in_a_notebook])
def test_ctrl_c_cancels_a_stuck_async_function(where):
    cancelled = threading.Event()

    async def stuck(**_):
        threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    def work():
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            Scorer([stuck])(COLUMNS)
        signal.signal(signal.SIGINT, before)

    where(work)
    assert cancelled.wait(10)


def test_prints_go_to_stderr_and_the_directory_is_restored(tmp_path, monkeypatch, capfd):
    def noisy(completions, **_):
        print("python")
        print("original", file=sys.__stdout__)
        subprocess.run(["echo", "child"], check=True)
        ctypes.CDLL(None).printf(b"libc\n")
        os.chdir("..")
        return [1] * len(completions)

    (tmp_path / "loud.py").write_text("import os\nprint('loading')\nos.chdir('/')\nquiet = print\n")
    monkeypatch.chdir(tmp_path)
    Scorer(["loud.py:quiet"])
    Scorer([noisy])(COLUMNS)
    os.write(1, b"after")
    out, err = capfd.readouterr()
    assert out == "after" and set(err.split()) == {"loading", "python", "original", "child", "libc"}
    assert Path.cwd() == tmp_path


def test_a_function_keeps_its_own_alarms_and_child_processes():
    def bounded(completions, **_):
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: None))
        (child := multiprocessing.get_context("fork").Process(target=os._exit, args=[5])).start()
        child.join()
        return [child.exitcode] * len(completions)

    assert Scorer([bounded], timeout_seconds=60)(COLUMNS) == {"bounded": [5, 5, 5]}


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("raise SystemExit", r"calls exit\(None\)"),
        ("from os import _exit\n_exit(0)", r"calls exit\(0\)"),
        ("import time\ntime.sleep(60)", r"(?s)has not loaded in .*time.sleep\(60\)"),
    ],
)
def test_a_module_that_exits_or_hangs_does_not_load(source, said, tmp_path):
    (tmp_path / "script.py").write_text(source)
    with pytest.raises(ScoringError, match=said):
        Scorer([f"{tmp_path}/script.py:f"], timeout_seconds=0.2)
