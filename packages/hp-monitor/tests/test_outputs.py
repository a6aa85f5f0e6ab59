import io
import json
import re
import threading
from pathlib import Path

import pytest
import torch
import wandb
from pyiceberg.catalog import load_catalog
from pyiceberg.exceptions import CommitStateUnknownException

from hp_monitor import (
    Attention,
    Console,
    Forgiving,
    IcebergTable,
    JsonLines,
    StateMonitor,
    WandB,
    expert_metrics,
    peak_tflops,
)
from hp_monitor.cli import main


def test_the_megatron_line_is_what_its_parsers_read():
    stream = io.StringIO()
    console = Console(500, every=2, style="megatron", stream=stream)
    same = {
        "training/lr": 2e-5,
        "training/grad_norm": 0.912,
        "data/step_samples": 8,
        "data/step_tokens": 1370,
    }
    same |= {"data/consumed_samples": 160, "data/consumed_tokens": 27410, "performance/mfu": 0.356}
    same |= {
        "memory/device_max_allocated_gb": 4.7,
        "memory/device_max_reserved_gb": 4.8,
        "memory/host_peak_rss_gb": 1,
    }
    same |= {"memory/host_used_gb": 5.1, "memory/host_available_gb": 18.2, "memory/host_percent": 21.9}
    console.write(19, same | {"training/total_loss": 1.0, "performance/step_time": 3.0})
    console.write(20, same | {"training/total_loss": 1.5, "performance/step_time": 4.0})
    assert stream.getvalue() == (
        " iteration       20/     500 | consumed samples:        160 | consumed tokens:      27410 | "
        "elapsed time per iteration (ms): 3500.00 | tokens/s: 391.43 | mfu: 35.60 | learning rate: "
        "2.000000E-05 | "
        "global batch size:     8 | lm loss: 1.250000E+00 | grad norm: 0.912 | max_memory_allocated(GB): "
        "4.70 | "
        "max_memory_reserved(GB): 4.80 | cpu_used_memory(GB): 5.10 | cpu_available_memory(GB): 18.20 | "
        "cpu_memory_usage(%): 21.9 |\n"
    )


@pytest.mark.parametrize(
    "settings", [{}, {"window": 3}, {"chunk": 4}, {"causal": False, "chunk": 4}], ids=str
)
def test_attention_counts_the_pairs_that_its_mask_leaves(settings):
    query, key = torch.arange(11)[:, None], torch.arange(11)
    seen = (query - key < settings.get("window", 99)) & (
        query // settings.get("chunk", 99) == key // settings.get("chunk", 99)
    )
    seen &= (key <= query) | (not settings.get("causal", True))
    assert Attention(5, backward=False, **settings).flops(11) == 2 * 5 * seen.sum()


@pytest.mark.parametrize(
    ("name", "peak"),
    [("NVIDIA H100 PCIe", 756), ("NVIDIA H200", 989), ("NVIDIA L40S", 362), ("NVIDIA A100-SXM4-80GB", 312)],
)
def test_an_accelerators_peak_is_found_by_its_name(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_tflops(torch.device("cuda"), torch.bfloat16) == peak


def test_the_state_monitor_counts_what_is_not_finite_and_chooses_by_name():
    monitor = StateMonitor(["^b"], invert=True)
    monitor.add("a", torch.tensor([3.0, 4.0]))
    monitor.add("b", torch.tensor([torch.nan, torch.inf, -torch.inf]))
    expected = {"loss/device_accum_local_loss": 2, "grad/device_nan_count": 1, "grad/device_inf_count": 2}
    expected |= {"grad/device_local_norm": torch.nan, "grad/local_norm/a": 5}
    assert monitor.measure([1, 3]) == pytest.approx(expected, nan_ok=True)
    assert (
        expert_metrics([[6, 2, 0, 0]]).items()
        >= {"moe/imbalance/0": 3, "moe/idle_experts/0": 2, "moe/load/0/1": 0.25}.items()
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_a_failing_sink_warns_once_and_goes_on(tmp_path, capsys):
    def on_a_full_disk():
        sink = JsonLines(tmp_path / "metrics.jsonl")
        sink._file = Path("/dev/full").open("wb")  # noqa: SIM115
        return sink

    for sink in (Forgiving("first", on_a_full_disk), Forgiving("second", lambda: JsonLines(tmp_path))):
        sink.write(1, {"a": 1.0})
        sink.write(2, {"a": 1.0})
        sink.close()
    assert re.findall(r"warning: (\w+) fails", capsys.readouterr().err) == ["second", "first"]


def test_a_table_holds_each_step_of_each_run_once(tmp_path, monkeypatch):
    catalog = load_catalog("test", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri())
    monkeypatch.setattr("pyiceberg.catalog.load_catalog", lambda _: catalog)
    first, other = (IcebergTable("iceberg://test/runs.metrics", run_id=name) for name in "ab")
    for step in (1, 2, 3):
        first.write(step, {"loss": step})
        other.write(step, {"loss": 10 * step})
        if step == 1:
            other.close()
    first.close()
    # One was killed before a commit, and the other goes back a step.
    for name, history in {"a": {}, "b": {1: {"loss": 10}, 2: {"loss": 20}, 3: {"loss": 30}}}.items():
        resumed = IcebergTable("iceberg://test/runs.metrics", run_id=name, first_step=3, history=history)
        resumed.write(3, {"loss": 0.5})
        resumed.close()
    rows = catalog.load_table("runs.metrics").scan().to_arrow().to_pylist()
    assert sorted((row["run_id"], row["step"], row["value"]) for row in rows) == [
        *(("a", 1, 1), ("a", 2, 2), ("a", 3, 0.5)),
        *(("b", 1, 10), ("b", 2, 20), ("b", 3, 0.5)),
    ]


def test_a_slow_commit_holds_no_step_up_and_one_whose_answer_is_lost_lands_once(tmp_path, monkeypatch):
    catalog = load_catalog("test", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri())
    monkeypatch.setattr("pyiceberg.catalog.load_catalog", lambda _: catalog)
    monkeypatch.setattr("hp_monitor.iceberg._SECONDS_PER_COMMIT", -1)
    sink, commit = IcebergTable("iceberg://test/runs.metrics", run_id="a"), catalog.commit_table
    stepped, waited = threading.Event(), []

    def slow_and_unanswered(*given):
        monkeypatch.setattr(catalog, "commit_table", commit)
        waited.append(stepped.wait(5))
        commit(*given)
        raise CommitStateUnknownException("no answer")

    monkeypatch.setattr(catalog, "commit_table", slow_and_unanswered)
    sink.write(1, {"loss": 1})
    sink.write(2, {"loss": 2})
    stepped.set()
    sink.close()
    assert waited == [True]
    assert sorted(catalog.load_table("runs.metrics").scan().to_arrow()["step"].to_pylist()) == [1, 2]


@pytest.fixture
def offline(tmp_path, monkeypatch):
    for key, value in {
        "MODE": "offline",
        "CONSOLE": "off",  # A run would capture the summary that another prints.
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{key}", str(value))


def test_wandb_leaves_the_callers_own_run_alone(offline, tmp_path):
    own = wandb.init(dir=str(tmp_path), id="own")
    try:
        sink = WandB(tmp_path, run_id="abc")
        sink.write(7, {"training/total_loss": 1.0})
        sink.close()
        assert wandb.run is own
        own.log({"still/open": 1})
    finally:
        wandb.teardown()
    logs = {file.name: file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")}
    assert b"still/open" in logs["run-own.wandb"] and b"training/total_loss" not in logs["run-own.wandb"]
    assert b"training/total_loss" in logs["run-abc.wandb"]


def test_wandb_gets_the_metrics_offline(offline, tmp_path):
    sink = WandB(tmp_path, run_id="abc", project="test")
    sink.write(7, {"training/total_loss": 1.234375})
    sink.write(5, {"training/total_loss": 7.65625})  # after a rollback
    assert (sink._run.summary["step"], sink._run.summary["training/total_loss"]) == (5, 7.65625)
    sink.close()
    wandb.teardown()  # in 0.19 its service may write the file after the run has finished
    (file,) = tmp_path.glob("wandb/offline-run-*/run-abc.wandb")
    assert b"training/total_loss" in file.read_bytes() and b"1.234375" in file.read_bytes()


def test_a_report_overlays_runs_and_escapes_their_text(tmp_path, capsys):
    folders = [tmp_path / "<img src=x>", tmp_path / "other"]
    for folder in folders:
        sink = JsonLines(folder / "metrics.jsonl")
        for step, loss in enumerate([2.0, float("nan"), 1.0], 1):
            pace = {
                "performance/slowest_rank": step % 2,
                "performance/slowest_rank_lag": 5 if step == 2 else 1,
            }
            sink.write(step, {"training/total_loss": loss, "training/lr": 0.1} | pace)
        sink.close()
    (folders[1] / "abnormal_training_state.json").write_text(
        json.dumps([{"step": 2, "origins": ["<script>"]}])
    )
    assert main(["report", *map(str, folders), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(run["last_loss"], run["slowest_rank"], run["abnormal_steps"]) for run in found["runs"]] == [
        (1, 0, []),
        (1, 0, [2]),
    ]
    page = Path(found["report"]).read_text()
    assert page.count("<polyline") == 4 and "&lt;script&gt;" in page
    assert not re.search("<script|<img|nan|http:|https:", page)
    assert main(["report", str(tmp_path)]) == 2


def test_a_report_replaces_only_a_report_and_names_are_shown_escaped(tmp_path, capsys):
    (run := tmp_path / "a\x1b[2J").mkdir()
    (run / "metrics.jsonl").write_text('{"step": 1, "training/total_loss": 1}\n')
    (run / "answers.json").write_text('{"mine": 1}')
    assert main(["report", str(run)]) == main(["report", str(run)]) == 0
    (run / "report.html").write_text("<!doctype html>mine")
    assert main(["report", str(run)]) == main(["report", str(run), "--to", str(run / "metrics.jsonl")]) == 2
    assert (run / "report.html").read_text() == "<!doctype html>mine"
    said = "".join(capsys.readouterr())
    assert "\x1b" not in said and said.count("a\\x1b[2J") == 4 and "with --to" in said


def page_of(folder, losses, held_out=None, summary=None):
    lines = [{"step": step, "training/total_loss": loss} for step, loss in enumerate(losses, 1)]
    lines = [{"step": 0}, *lines] if held_out else lines
    for step, loss in (held_out or {}).items():
        lines[step]["eval/loss"] = loss
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if summary:
        (folder / "eval").mkdir()
        (folder / "eval/scores.json").write_text(json.dumps(summary))
    assert main(["report", str(folder)]) == 0
    return (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("losses", "held_out", "headline"),
    [
        ([3, 2, 1], {0: 3, 1: 2, 3: 2.5}, "It overfitted."),
        ([3, 3, 3], {0: 3, 3: 2.95}, "It learned too little."),
        ([3, 3, 3], None, "It learned too little."),
        ([3, 4, 5], {0: 3, 3: 5}, "It got worse."),
        ([3, float("nan")], None, "It diverged."),
        ([3, 2, 1], {0: 3, 3: 0.22}, "The loss fell on records that it never saw."),
        ([3, 2, 1], None, "Its answers have not been scored."),
    ],
)
def test_the_report_judges_the_losses(losses, held_out, headline, tmp_path):
    assert re.search("<b>(.*?)</b>", page_of(tmp_path, losses, held_out))[1] == headline


@pytest.mark.parametrize(
    ("before", "after", "lower", "headline"),
    [
        (0.1, 0.9, [], "It worked."),
        (0.0, 0.0, [], "It learned too little: most answers are wrong."),
        (0.0, 0.3, [], "Its answers improved, but most are still wrong."),
        (0.7, 0.75, [], "Its answers are not clearly better."),
        (1.0, 1.0, [], "Its answers were all right already."),
        (0.9, 0.6, [], "Its answers got worse."),
        (0.6, 0.9, ["exact_match"], "Its answers got worse."),
    ],
)
def test_the_report_judges_the_scores_and_text_stays_text(before, after, lower, headline, tmp_path):
    scores = {"value": after, "low": after - 0.1, "high": after + 0.1}
    scores |= {"base": before, "base_low": before - 0.1, "base_high": before + 0.1}
    example = dict.fromkeys(("prompt", "reference", "base", "answer"), "<img src=x>") | {"scores": {"<i>": 1}}
    summary = {"format_version": 1, "records": 50, "step": 3, "lower_is_better": lower, "cut_off": 0}
    summary |= {"scores": {"exact_match": scores, "<img>": scores}, "examples": [example]}
    page = page_of(tmp_path, [3, 2, 1], {0: 3, 3: 0.22}, summary)
    assert re.search("<b>(.*?)</b>", page)[1] == headline
    assert page.count("&lt;img src=x&gt;") == 4 and "<img" not in page and "<i>" not in page
