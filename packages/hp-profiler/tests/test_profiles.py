import json
import time

import fsspec
import pytest
import torch
import torch.distributed as dist

from hp_profiler import MemoryConfig, MemoryWindow, Profiler, ProfilerConfig, section, summarize
from hp_profiler.cli import main
from hp_testkit.ranks import run_ranks


def loop(folder, config=None, *, steps=4, slow_reader=False, slow_rank=None):
    rank = dist.get_rank() if dist.is_initialized() else 0
    profiler, model = (
        Profiler(config or ProfilerConfig(start_step=2), folder, rank=rank),
        torch.nn.Linear(512, 512),
    )
    for step in range(1, steps + 1):
        with profiler.step(step):
            with section("data"):
                time.sleep(0.3 * slow_reader)
            time.sleep(0.3 * (rank == slow_rank))
            model(torch.ones(512, 512)).sum().backward()
            if dist.is_initialized():
                dist.all_reduce(model.bias.grad)
    profiler.close()


def steps_in(file):
    return sorted(
        e["name"] for e in json.loads(file.read_text())["traceEvents"] if e["name"].startswith("hp/step")
    )


@pytest.mark.parametrize(("steps", "recorded"), [(9, [3, 4, 5]), (4, [3, 4]), (2, [])])
def test_a_trace_holds_the_window_as_far_as_the_run_went(steps, recorded, tmp_path):
    loop(tmp_path, ProfilerConfig(start_step=3, stop_step=5), steps=steps)
    assert [steps_in(file) for file in tmp_path.glob("rank_0/*")] == [
        [f"hp/step {n}" for n in recorded]
    ] * bool(recorded)


def test_the_summary_finds_a_slow_reader(tmp_path, capsys):
    loop(tmp_path, slow_reader=True)
    found = summarize(tmp_path)
    assert (found["bottleneck"], found["straggler"], found["steps"]) == ("data", None, 3)
    assert found["seconds"]["data"] >= 0.3 and "mm" in found["top_operators"][0]["name"]
    assert main(["summary", str(tmp_path)]) == 0 and "waiting for data" in capsys.readouterr().out
    assert main(["summary", str(tmp_path / "none")]) == 2


def with_slow_rank(folder, rank):
    loop(folder, slow_rank=rank)


@pytest.mark.parametrize("rank", [0, 2])
def test_the_summary_finds_a_slow_rank(rank, tmp_path):
    run_ranks(3, with_slow_rank, tmp_path, rank)
    found = summarize(tmp_path)
    assert (found["bottleneck"], found["straggler"]) == ("straggler", rank)
    waits = {one: causes.get("reduction", 0) for one, causes in found["idle"].items()}
    assert min(waits, key=waits.get) == rank and waits[1] == pytest.approx(found["ranks"][1]["communication"])


def test_an_accelerators_kernels_and_an_npus_table_are_read(tmp_path):
    spans = [
        ("user_annotation", "hp/step 1", 0, 100),
        ("kernel", "sm90_gemm", 10, 30),
        ("kernel", "ncclAllGather", 20, 50),
    ]
    spans += [("kernel", "flash_fwd", 70, 10), ("cpu_op", "aten::mm", 0, 100)]
    events = [
        {"ph": "X", "cat": cat, "name": name, "ts": at, "dur": dur, "tid": name}
        for cat, name, at, dur in spans
    ]
    for folder in ("gpu/rank_0", "npu/rank_0/ASCEND_PROFILER_OUTPUT"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "gpu/rank_0/a.pt.trace.json").write_text(json.dumps({"traceEvents": events}))
    (tmp_path / folder / "step_trace_time.csv").write_text(
        "Step,Computing,Communication(Not Overlapped),Free\n1,60,30,10\n"
    )
    gpu, npu = (
        {k: v for k, v in summarize(tmp_path / name)["shares"].items() if v} for name in ("gpu", "npu")
    )
    assert gpu == pytest.approx({"matmul": 0.3, "communication": 0.3, "attention": 0.1, "overhead": 0.3})
    assert npu == pytest.approx({"other_compute": 0.6, "communication": 0.3, "overhead": 0.1})


@pytest.mark.parametrize("url", ["memory://traces", "nothing://user:secret@traces"])
def test_a_trace_is_uploaded_and_its_local_copy_stays(url, tmp_path, capsys):
    loop(tmp_path, ProfilerConfig(stop_step=1, output_path=url), steps=1)
    (file,) = tmp_path.glob("rank_0/*")
    if url.startswith("memory"):
        assert fsspec.filesystem("memory").cat(f"traces/rank_0/{file.name}") == file.read_bytes()
    else:
        assert "could not be copied to nothing://traces" in capsys.readouterr().err


def test_a_cpus_peak_memory_is_told_by_kind(tmp_path):
    model, window = (
        torch.nn.Linear(10, 20, bias=False),
        MemoryWindow(MemoryConfig(start_step=2, end_step=3), tmp_path),
    )
    for rows in (900, 7, 5, 800):
        window.before_step()
        model(torch.ones(rows, 10)).tanh().sum().backward()
        window.after_backward(lambda: {"weights": [model.weight], "gradients": [model.weight.grad]})
        window.after_step()
    peaks = json.loads((tmp_path / "rank_0.json").read_text())["peak_bytes"]
    assert peaks.items() >= {"weights": 800, "gradients": 800, "activations": 4 * 7 * 30}.items()


def test_outputs_replace_earlier_ones_and_nothing_else(tmp_path):
    (tmp_path / "rank_0").mkdir()
    (mine := tmp_path / "mine").write_text("mine")
    (tmp_path / "rank_0/steps_1-1.pt.trace.json").hardlink_to(mine)
    (tmp_path / "rank_0.json").symlink_to(mine)
    for _ in range(2):
        loop(tmp_path, ProfilerConfig(stop_step=1, output_path="memory://own"), steps=1)
        MemoryWindow(MemoryConfig(start_step=0), tmp_path).close()
    found = {file.name: file.read_text() == "mine" for file in tmp_path.rglob("*.json")}
    assert found == {
        **{"rank_0.json": True, "steps_1-1.pt.trace.json": True},
        **{"rank_0.2.json": False, "steps_1-1.2.pt.trace.json": False},
    }
    assert fsspec.filesystem("memory").find("own") == ["/own/rank_0/steps_1-1.2.pt.trace.json"]
