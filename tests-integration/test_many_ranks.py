"""What a rank does must not grow with the number of ranks, and what keeps it so must change no result."""

import json
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from hp_base import InputError
from hp_data.dataset.cache import TokenStore
from hp_parallel.data_parallel import gloo
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_testkit.simulation import Counting, as_first_of
from hp_trainer.checkpoint import index, tensors
from hp_trainer.checkpoint.state import Checkpoint
from hp_trainer.data import loader
from hp_trainer.run.loop import Loop
from hp_trainer.runtime import board
from hp_trainer.runtime.watchdog import Watchdog
from runs import arguments, assert_matches_plain_loop, assert_same_bits, command, sizes, train, write_lines


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def train_as_among_many(config):
    with patch.object(loader, "MOST_RANKS_READING_ALL", 1), patch.object(index, "MOST_RANKS_IN_ONE", 1):
        train(config)


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        pytest.param("llama", 2, {"data.packing": False}, id="fsdp"),
        slow("llama", 3, {"fsdp_config.dp_shard_size": 1}, id="replicas"),
        slow("llama", 4, sizes(tp=2), id="tp"),
        slow("llama", 4, sizes(cp=2), id="cp"),
        slow("llama", 4, sizes(pp=2) | {"data.packing": False}, id="pp"),
        slow("llama", 4, sizes(pp=2) | {"training.micro_batch_tokens": 100}, id="pp-packed"),
        slow(
            "llama",
            3,
            {"data.streaming": True, "data.max_seq_len": 512, "training.train_iters": 3},
            id="streamed",
        ),
        slow("mixtral", 4, sizes(ep=2), id="ep"),
        slow("llama", 4, sizes(tp=2) | {"data.streaming": True, "data.max_seq_len": 160}, id="stream"),
    ],
)
def test_ranks_that_read_only_their_shares_match_the_plain_loop(family, ranks, keys, models, config, chats):
    config |= keys | {"model.name_or_path": models(family)}
    run_ranks(ranks, train_as_among_many, config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_nine_ranks_match_the_plain_loop(config, chats):
    train(config, 9)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_shares_give_one_process_s_terms_sources_and_counts(models, config, chats, tmp_path):
    other = oracle.write_chats(tmp_path / "other.jsonl", oracle.make_chats(14)[11:])
    config |= {
        "model.name_or_path": models("mixtral"),
        "data.source": [{"source": str(config["data.source"])}, {"source": str(other)}],
        "data.shuffle": True,
        "model.mtp_depth": 2,
        "loss.moe_balance_weight": 0.1,
        "loss.prompt_weight": 0.3,
    }
    train(alone := config | {"output_dir": tmp_path / "alone"})
    run_ranks(3, train_as_among_many, config)
    for found, expected in zip(*(oracle.read_metrics(c["output_dir"]) for c in (config, alone)), strict=True):
        names = [name for name in expected if name.startswith(("training/", "data/"))]
        assert {name: found[name] for name in names} == pytest.approx(
            {n: expected[n] for n in names}, rel=1e-4
        )


def second_step(config, ranks):
    """The counts of rank 0, on real tensors."""
    step, read, found = Loop._step, TokenStore.samples, Counter()

    def counted(loop, state, batches):
        found.clear()
        with Counting() as counting:
            sys.setprofile(lambda *_: found.update(["calls"]))
            try:
                return step(loop, state, batches)
            finally:
                sys.setprofile(None)
                found.update(counting.counts)
                steps.append(found.copy())

    def reading(store, *arguments, **options):
        found.update(["records"])
        return read(store, *arguments, **options)

    steps = []
    with (
        as_first_of(ranks),
        patch.object(Loop, "_step", counted),
        patch.object(TokenStore, "samples", reading),
        patch.object(index, "MOST_RANKS_IN_ONE", 1),
    ):
        train(config | {"output_dir": config["output_dir"] / str(ranks)})
    return steps[1]


@pytest.mark.parametrize(
    ("each", "tokens", "keys"),
    [
        slow(1, 128, {}, id="long"),
        slow(16, 8, {}, id="short"),
        slow(1, 128, {"monitor.monitor_on": True}, id="watched"),
    ],
)
def test_a_rank_s_step_is_the_same_work_among_16_and_1024(each, tokens, keys, config, tmp_path):
    rows = [
        {"prompt_ids": [3 + at % 250], "completion_ids": [5] * (tokens - 1)} for at in range(3 * 1024 * each)
    ]
    config |= keys | {
        "data.source": write_lines(tmp_path / "ids.jsonl", rows),
        "training.train_iters": 3,
        "checkpoint.export": False,
    }
    few, many = (second_step(config | {"training.global_batch_size": each * n}, n) for n in (16, 1024))
    assert many["records"] == few["records"] == each
    assert many["collectives"] == few["collectives"]
    assert many["operators"] <= few["operators"]
    assert many["calls"] <= 1.02 * few["calls"]


def indexes_read(config):
    with patch.object(index, "_read", wraps=index._read) as read:
        train_as_among_many(config)
    return [call.args[0].name for call in read.call_args_list]


@pytest.mark.parametrize(
    ("ranks", "keys", "owners"),
    [
        slow(2, {}, [0, 1], id="fsdp"),
        slow(4, {"fsdp_config.dp_shard_size": 2}, [0, 1, 0, 1], id="hsdp"),
        slow(2, {"optimizer.name": "adamw_8bit", "training.precision": "bf16"}, [0, 1], id="8-bit"),
    ],
)
def test_a_resume_reads_one_rank_s_index_and_is_bit_for_bit(ranks, keys, owners, models, config, tmp_path):
    config |= keys | {"model.name_or_path": models(intermediate_size=256), "checkpoint.keep": 1}
    run_ranks(ranks, train_as_among_many, config | {"output_dir": tmp_path / "whole"})
    run_ranks(ranks, train_as_among_many, config | {"training.stop_at_step": 1})
    assert run_ranks(ranks, indexes_read, config) == [[f"__{owner}.metadata"] for owner in owners]
    assert_same_bits(config["output_dir"], tmp_path / "whole")
    assert len(list((config["output_dir"] / "checkpoints").iterdir())) == 1


@pytest.mark.slow
def test_the_ranks_own_indexes_load_in_other_layouts_and_export(config, chats, tmp_path):
    run_ranks(3, train_as_among_many, config | {"training.stop_at_step": 1})
    run_ranks(4, train_as_among_many, config | sizes(tp=2, pp=2) | {"training.stop_at_step": 2})
    assert command("export", config["output_dir"], "--to", tmp_path / "second") == 0
    train(config | {"output_dir": tmp_path / "short", "training.train_iters": 2})
    exported, expected = (oracle.weights_of(oracle.load(tmp_path / to)) for to in ("second", "short/model"))
    torch.testing.assert_close(exported, expected, rtol=0, atol=1e-5)
    train(config)
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
def test_a_lost_index_is_damage_and_no_shard_is_passed_over(config, tmp_path):
    run_ranks(2, train_as_among_many, config | {"training.stop_at_step": 1})
    (saved,) = (config["output_dir"] / "checkpoints").iterdir()
    (saved / "__1.metadata").unlink()
    with pytest.raises(InputError, match=r"__1\.metadata is missing"):
        train(config)
    listed = json.loads((saved / "checksums.json").read_text())
    del listed["__1.metadata"]
    (saved / "checksums.json").write_text(json.dumps(listed))
    with pytest.raises(InputError, match="does not fit this model"):
        train(config, 2)


@pytest.mark.slow
def test_plan_forecasts_the_bytes_that_a_rank_of_many_sends(models, config, tmp_path, capsys):
    rows = [{"prompt_ids": [3 + at % 250], "completion_ids": [5] * 127} for at in range(3 * 64)]
    config |= sizes(tp=1, cp=1, pp=1) | {
        "model.name_or_path": models(hidden_size=128, intermediate_size=256, num_hidden_layers=8),
        "data.source": write_lines(tmp_path / "ids.jsonl", rows),
        "training.train_iters": 3,
        "fsdp_config.reshard_after_forward": True,
        "checkpoint.export": False,
    }

    def forecast(*flags):
        capsys.readouterr()
        keys = config | {"training.global_batch_size": 8, "training.device": "auto"}
        keys["fsdp_config.dp_shard_size"] = 8
        assert command("plan", *arguments(keys), "--devices", 8, "--device-memory", "80GB", *flags) == 0
        return capsys.readouterr().out

    usual, slower = (json.loads(forecast("--json", *flags))["forecast"] for flags in ([], ["--network", 1]))
    assert [row["devices"] for row in usual] == [8, 16, 64, 256, 1024]
    assert usual[2]["layout"] == "HSDP, 8 replicas of 8 shards"
    config |= {"training.global_batch_size": 64, "fsdp_config.dp_shard_size": 8}
    with patch.object(gloo, "MOST_RANKS", 0):
        assert usual[2]["communicated_gb"] * 2**30 == pytest.approx(second_step(config, 64)["sent"], rel=0.03)
    # Only the gradients' sum over the replicas leaves a node.
    between = 2 * 7 / 8 * 4 * oracle.load(config["model.name_or_path"]).num_parameters() / 8
    assert slower[2]["step_seconds"] - usual[2]["step_seconds"] == pytest.approx(
        between * 8 * (1 - 1 / 320) / 1e9
    )
    assert slower[0] == usual[0]
    assert "A forecast, not a measurement" in forecast()


@pytest.mark.slow
def test_ranks_that_read_only_their_shards_begin_on_one_process_s_masters(models, config, tmp_path):
    config |= {"model.name_or_path": tmp_path / "model", "training.precision": "bf16", "optimizer.lr": 0}
    shutil.copytree(models("mixtral"), tmp_path / "model")
    oracle.load(models("mixtral")).bfloat16().save_pretrained(tmp_path / "model")
    config["training.stop_at_step"] = 1
    train(config | {"output_dir": tmp_path / "alone"})
    train(config | sizes(tp=2, ep=2), 6)
    alone, shared = (Checkpoint.read(next(tmp_path.glob(f"{to}/checkpoints/*"))) for to in ("alone", "run"))
    for name in alone.trained:
        expected = tensors.weight_reader(alone)(name)
        assert not torch.equal(expected, expected.bfloat16().float()) or name not in alone.dithered
        assert torch.equal(tensors.weight_reader(shared)(name), expected), name
    assert alone.dithered


class SlowStore:
    """A store that many ranks keep busy."""

    def __init__(self):
        self._store = torch.distributed.HashStore()

    def __getattr__(self, name):
        time.sleep(0.05)
        return getattr(self._store, name)


@pytest.mark.slow
def test_a_busy_store_still_tells_which_of_many_ranks_stalled(monkeypatch):
    store, size, busy, dead = SlowStore(), 40, 17, 31
    monkeypatch.setattr(board, "default_store", lambda: store)
    monkeypatch.setattr(torch.distributed, "PrefixStore", lambda _, store: store)
    monkeypatch.setattr(Watchdog, "_device_is_busy", lambda self: self._mesh.rank != busy)

    def describe(rank):
        mesh = SimpleNamespace(rank=rank, size=size, on_first_rank=lambda work: work())
        return Watchdog(mesh, 5, owns_process=False)._describe_stall()

    with ThreadPoolExecutor(size) as threads:
        (said,) = set(threads.map(describe, set(range(size)) - {dead}))
    assert said.startswith("rank 17, 31 stalled")
    assert "Rank 17 is at:" in said and "Rank 31 does not answer." in said
