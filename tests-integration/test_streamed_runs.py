"""Streamed runs, against the plain loop and against runs that read their data ahead."""

import json
import shutil
import socket
import threading
from contextlib import suppress
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hp_vlm_sft
import post_training
from hp_base import InputError
from hp_testkit import oracle, vision
from runs import arguments, assert_matches_plain_loop, assert_same_bits, command, lines_of, train, write_lines

STREAM = {"data.streaming": True, "data.max_seq_len": 160}
SHUFFLED = STREAM | {"data.shuffle": True, "data.shuffle_buffer": 12}


def in_shards(folder, chats, size=9):
    folder.mkdir()
    for at in range(0, len(chats), size):
        rows = [{"messages": chat} for chat in chats[at : at + size]]
        if at % (2 * size):
            pq.write_table(pa.Table.from_pylist(rows), folder / f"part{at}.parquet", row_group_size=4)
        else:
            write_lines(folder / f"part{at}.jsonl", rows)
    return folder


@pytest.fixture
def many():
    return oracle.make_chats(43)


@pytest.fixture
def sharded(config, many, tmp_path):
    return config | SHUFFLED | {"data.source": in_shards(tmp_path / "shards", many)}


def logged(run, key):
    return [line[key] for line in oracle.read_metrics(run) if key in line]


def test_a_stream_trains_as_the_plain_loop_does(config, chats):
    train(config := config | STREAM | {"data.shuffle_buffer": 4})
    assert_matches_plain_loop(config, chats)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("length", [{"training.epochs": 2.5}, {"training.train_samples": 18}])
def test_its_length_and_rates_are_those_of_a_run_that_reads_ahead(precision, length, config, tmp_path):
    config |= length | {"lr_scheduler.name": "cosine", "training.precision": precision}
    train(config)
    assert train(config | STREAM | {"output_dir": tmp_path / "streamed"}).status == "finished"
    assert_same_bits(tmp_path / "streamed", config["output_dir"])


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_on_other_ranks(sharded, many, tmp_path):
    config = sharded | {"training.epochs": 2, "lr_scheduler.name": "linear"}
    whole = train(config).output_dir
    tokens = sum(len(one.ids) for one in oracle.as_documents(many))
    assert sum(logged(whole, "data/step_tokens")[:9]) == tokens
    assert logged(whole, "data/consumed_tokens")[-1] == 2 * tokens
    assert logged(whole, "training/lr")[-1] == pytest.approx(0.02 / 18)
    for name, counts in {"alone": (1, 1, 1), "moved": (2, 3, 1)}.items():
        for ranks, stop in zip(counts, (4, 11, None), strict=True):
            result = train(config | {"output_dir": tmp_path / name, "training.stop_at_step": stop}, ranks)
            write_lines(config["data.source"] / f"later-{name}.jsonl", [{"text": "added meanwhile"}])
        assert (result.status, result.step) == ("finished", 18)
        (config["data.source"] / f"later-{name}.jsonl").unlink()
    assert_same_bits(tmp_path / "alone", whole)
    start = oracle.weights_of(oracle.load(config["model.name_or_path"]))
    oracle.assert_same_training(oracle.read_run(tmp_path / "moved"), oracle.read_run(whole), start)
    assert train(config).status == "already finished"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_record_stops_it_at_a_saved_step(ranks, config, tmp_path, capfd):
    rows = [{"prompt_ids": [1 + at % 200, 1 + at // 200], "completion_ids": [7]} for at in range(1200)]
    rows[1100]["completion_ids"] = [99_999]
    config |= STREAM | {"data.source": write_lines(tmp_path / "ids.jsonl", rows)}
    config |= {"training.micro_batch_tokens": 1024, "training.global_batch_size": 200}
    with pytest.raises(Exception, match=r"(?s)ids.jsonl, line 1101: .*99999.*Step 5 is saved"):
        train(config, ranks)
    assert train(config | {"data.on_error": "skip"}, ranks).step == 6
    assert logged(config["output_dir"], "data/consumed_samples")[-1] == 1199
    assert logged(config["output_dir"], "data/skipped_records") == [1]
    assert "ids.jsonl, line 1101" in capfd.readouterr().err


@pytest.mark.slow
def test_a_rollback_seeks_back_and_names_the_records(config, tmp_path):
    config |= {
        "training.global_batch_size": 2,
        "checkpoint.every_steps": 1,
        "monitor.on_abnormal": "rollback",
    }
    norms = logged(train(config | {"output_dir": tmp_path / "plain"}).output_dir, "training/grad_norm")
    config |= {"monitor.global_norm_spike_threshold": 0.999 * max(norms)}
    config |= {"monitor.global_norm_spike_count_threshold": 1}
    runs = [
        train(config).output_dir,
        train(config | STREAM | {"output_dir": tmp_path / "streamed"}).output_dir,
    ]
    assert_same_bits(*runs)
    found, expected = (next(run.glob("abnormal*.json")).read_text() for run in runs)
    assert json.loads(found)[0]["origins"] == json.loads(expected)[0]["origins"] != []


@pytest.mark.slow
def test_a_changed_file_is_named_and_may_be_accepted(sharded):
    train(sharded | {"training.stop_at_step": 2})
    with (sharded["data.source"] / "part18.jsonl").open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match=r"part18.jsonl has changed"):
        train(sharded)
    train(sharded | {"checkpoint.allow_changed_data": True})
    assert logged(sharded["output_dir"], "data/consumed_samples")[-1] == 43


@pytest.mark.slow
def test_held_out_records_are_evaluated_and_never_trained_on(sharded, many, evaluate, tmp_path):
    run = train(sharded | {"data.eval_fraction": 0.2}).output_dir
    held = lines_of(run / "held_out.jsonl")
    assert 3 < len(held) < 16
    assert logged(run, "data/consumed_samples")[-1] + logged(run, "data/held_out_records")[-1] == 43
    assert len(logged(run, "eval/loss")) == 2
    other = shutil.move(sharded["data.source"], tmp_path / "elsewhere")
    found, answers = evaluate(run, "generation.max_new_tokens=2")
    assert (found["held_out"], len(answers)) == (True, len(held))
    # Nobody kept the prompts of the stream.
    assert evaluate(run, "--data", other, "generation.max_new_tokens=2")[0]["held_out"] is None


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_preferences_stream(method, config, tmp_path):
    config, _ = post_training.with_method(config, method, tmp_path)
    post_training.train(config)
    post_training.train(config | STREAM | {"output_dir": tmp_path / "streamed", "method": "auto"})
    start = oracle.weights_of(oracle.load(config["model.name_or_path"]))
    oracle.assert_same_training(*map(oracle.read_run, (tmp_path / "streamed", config["output_dir"])), start)


@pytest.mark.slow
def test_rewards_see_a_streamed_records_own_columns(config, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def near(completions, wanted, **_):\n"
        "    return [-abs(len(str(one)) - size) for one, size in zip(completions, wanted)]\n"
    )
    rows = [
        {"prompt": [{"role": "user", "content": "abc"[at % 3] * at}], "wanted": 9 * at} for at in range(1, 9)
    ]
    config |= {"data.source": write_lines(tmp_path / "prompts.jsonl", rows), "method": "grpo"}
    config |= {"grpo.rewards": f"{tmp_path}/rewards.py:near", "grpo.group_size": 3}
    config |= {"generation.max_new_tokens": 6, "training.global_batch_size": 3, "training.epochs": 2}
    post_training.train(config)
    post_training.train(config | STREAM | {"output_dir": tmp_path / "streamed"})
    assert logged(tmp_path / "streamed", "training/reward") == logged(config["output_dir"], "training/reward")
    assert_same_bits(tmp_path / "streamed", config["output_dir"])


@pytest.mark.slow
def test_data_and_plan_describe_a_stream(sharded, capsys):
    words = [
        "--model",
        sharded["model.name_or_path"],
        "--data",
        sharded["data.source"],
        "data.streaming=true",
    ]
    assert command("data", *words, "--json") == 0
    (stream,) = json.loads(capsys.readouterr().out)["stream"]
    assert (stream["files"], stream["estimated_records"]) == (5, 43)
    assert command("plan", *words, "training.epochs=3", "training.global_batch_size=5") == 0
    assert "27 steps" in capsys.readouterr().out


class DroppingRelay:
    """It passes connections on to a local port, and cuts every third reply short."""

    def __init__(self, port):
        self._to, self._replies, self.dropped, self.drops = port, count(), 0, False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._to))
                for ends in ((near, far, False), (far, near, self.drops)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink, cuts):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                has_body = not data.endswith(b"\r\n\r\n")  # A reply to HEAD has nothing to cut.
                if cuts and has_body and (cuts := next(self._replies) % 3 == 0):
                    self.dropped += 1
                    sink.sendall(data[:-20])
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.close()


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    relay = DroppingRelay(server.get_host_and_port()[1])
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{relay.port}", "EC2_METADATA_DISABLED": "true"}
    variables |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield boto3.client("s3", endpoint_url=f"http://127.0.0.1:{server.get_host_and_port()[1]}"), relay
    relay.close()
    server.stop()


@pytest.mark.slow
def test_an_s3_server_that_drops_connections_changes_nothing(sharded, s3, tmp_path):
    client, relay = s3
    client.create_bucket(Bucket="corpus")
    for file in sharded["data.source"].iterdir():
        client.upload_file(str(file), "corpus", f"chats/{file.name}")
    train(sharded)
    relay.drops, config = True, sharded | {"data.source": "s3://corpus/chats", "output_dir": tmp_path / "far"}
    train(config | {"training.stop_at_step": 3})
    train(config)
    assert relay.dropped > 10
    assert_same_bits(tmp_path / "far", sharded["output_dir"])
    relay.drops = False
    ahead = config | {"data.streaming": False, "output_dir": tmp_path / "ahead"}
    train(ahead | {"data.source": "s3://corpus/chats/*.jsonl"})
    assert logged(tmp_path / "ahead", "data/consumed_samples")[-1] == 25
    client.put_object(Bucket="corpus", Key="chats/part0.jsonl", Body=b'{"text": "another"}')
    with pytest.raises(InputError, match=r"s3://corpus/chats/part0.jsonl has changed"):
        train(config | {"training.epochs": 2})


@pytest.mark.slow
def test_a_table_that_grows_meanwhile_gives_its_snapshot_once(config, many, tmp_path, monkeypatch):
    from pyiceberg import catalog as catalogs
    from pyiceberg.utils.config import Config

    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__URI", f"sqlite:///{tmp_path}/catalog.db")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__WAREHOUSE", tmp_path.as_uri())
    monkeypatch.setattr(catalogs, "_ENV_CONFIG", Config())
    rows = pa.Table.from_pylist([{"messages": chat} for chat in many])
    with catalogs.load_catalog("lake") as catalog:
        catalog.create_namespace("sft")
        table = catalog.create_table("sft.chats", rows.schema)
        for at in range(0, 43, 15):
            table.append(rows.slice(at, 15))
        config |= STREAM | {"data.source": "iceberg://lake/sft.chats", "data.shuffle_buffer": 6}
        config |= {"training.callbacks": [lambda event: table.append(rows.slice(0, 2))]}
        train(config | {"training.stop_at_step": 4})
        train(config)
        assert len(table.snapshots()) > 10
    assert_matches_plain_loop(config, many)


@pytest.mark.slow
def test_verify_and_sweep_take_a_stream(sharded, capsys):
    assert command("verify", *arguments(sharded)) == 0
    keys = {key: value for key, value in sharded.items() if key != "optimizer.lr"}
    keys |= {"data.eval_fraction": 0.2, "training.epochs": 2}
    capsys.readouterr()
    assert command("sweep", "--json", "--try", "optimizer.lr=1e-9,0.02", *arguments(keys)) == 0
    found = json.loads(capsys.readouterr().out)
    (best,) = (run for run in found["runs"] if run["path"] == found["best"])
    assert best["settings"] == {"optimizer.lr": 0.02}


@pytest.mark.slow
def test_images_stream(config, tmp_path):
    model, (file, *_) = (
        vision.save_tiny_vlm(tmp_path / "vlm", "idefics3"),
        vision.write_mixed_records(tmp_path, video=False),
    )
    config |= {"model.name_or_path": model, "data.source": file, "training.global_batch_size": 2}
    train(config, app=hp_vlm_sft.APP)
    train(config | {"data.streaming": True, "output_dir": tmp_path / "streamed"}, app=hp_vlm_sft.APP)
    assert_same_bits(tmp_path / "streamed", config["output_dir"])
