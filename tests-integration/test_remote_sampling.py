"""`generation.endpoint`, with `serve` in another process. Plain transformers and peft replay the runs."""

import copy
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import episodic
import runs
from hp_sampling import Prompt, RemoteSampler, VllmClient
from hp_sampling.clients import api
from hp_testkit import oracle
from hp_testkit.ranks import run_ranks
from hp_trainer import InputError, StepEnded, Trainer, TrainingError
from hp_trainer.memory.fit import SamplingRoom
from hp_trainer.trainer import sampling
from post_training import adapted, command, train, write
from runs import arguments, assert_same_bits, lines_of, nested, sizes
from served import server_of

slow = pytest.mark.slow
KEY, GROUP, ENDS = "sampler-secret", 4, [2, *range(100, 130)]
FAR = {"generation.max_logprob_gap": 5}
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def parity(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


@contextmanager
def serve(model, folder):
    words = [
        "serve",
        model,
        "--port",
        0,
        "--sampler",
        folder,
        "training.device=cpu",
        "generation.cache_gb=0.05",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "hp_post_train", *map(str, words)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"HP_SERVE_KEY": KEY, "OMP_NUM_THREADS": "1"},
    ) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            yield SimpleNamespace(url=url, model=model, process=process)
        finally:
            process.kill()


def ask(url, body=None):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    try:
        response = NO_PROXY.open(urllib.request.Request(url, body and json.dumps(body).encode(), headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def adapters_on(server):
    return [card["id"] for card in json.loads(ask(f"{server.url}/models")[1])["data"][1:]]


def disturbed(source, folder, by):
    """Return a copy of a model whose probabilities differ, as if it were quantized badly."""
    model = oracle.load(source)
    weight = model.model.norm.weight.data
    weight += by * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(shutil.copytree(source, folder))
    return folder


@pytest.fixture(scope="module")
def talker(models, tmp_path_factory):
    """Many tokens end its answers, which the servers' copies do not know."""
    copied = shutil.copytree(models(), tmp_path_factory.mktemp("talker") / "llama")
    (copied / "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    return copied


@pytest.fixture(scope="module")
def exact(models, tmp_path_factory):
    with serve(models(), tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(scope="module")
def inexact(models, tmp_path_factory):
    folder = disturbed(models(), tmp_path_factory.mktemp("inexact") / "llama", 2)
    with serve(folder, tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(scope="module")
def calling(caller, tmp_path_factory):
    folder = disturbed(caller, tmp_path_factory.mktemp("calling") / "llama", 0.5)
    with serve(folder, tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def config(config, talker, tmp_path, monkeypatch):
    monkeypatch.setenv("HP_SAMPLER_KEY", KEY)
    records = [{"prompt": "abcdefgh"[at:] * 2, "level": at % 2} for at in range(6)]
    return config | {
        "model.name_or_path": talker,
        "data.source": write(tmp_path / "prompts.jsonl", records),
        "grpo.rewards": [f"{__file__}:parity"],
        "grpo.group_size": GROUP,
        "generation.max_new_tokens": 10,
        "training.global_batch_size": 2,
        "lora.rank": 4,
        "optimizer.lr": 0.01,
    }


@pytest.fixture
def nobody():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def train_with_key(config, ranks=1):
    """Ranks come from a process that has an earlier environment."""
    return train(config) if ranks == 1 else run_ranks(ranks, partial(_train_rank, config))[0]


def _train_rank(config):
    os.environ["HP_SAMPLER_KEY"] = KEY
    return train(config)


def logprobs(model, line, temperature):
    prompt, answer = line["prompt_ids"], line["completion_ids"]
    whole = {"token_ids": prompt + answer, "sampled": [0] * len(prompt) + [1] * len(answer)}
    found = []
    for segment in line.get("segments", [whole]):
        ids, drawn = torch.tensor(segment["token_ids"]), torch.tensor(segment["sampled"]).bool()
        every = (model(input_ids=ids[None]).logits[0, :-1].double() / temperature).log_softmax(-1)
        found.append(every[range(len(every)), ids[1:]][drawn[1:]])
    return torch.cat(found)


def replay(config, served_base, weigh):
    """Return what plain peft learns from a run's rollouts, its first weights, and each step's gap."""
    run, is_gspo = config["output_dir"], config.get("grpo.loss") == "gspo"
    start, (low, high) = run.with_name("start"), (3e-4, 4e-4) if is_gspo else (0.2, 0.2)
    model, server = adapted(config, start), adapted({"model.name_or_path": served_base}, start)
    first, trained = copy.deepcopy(model), [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, config["optimizer.lr"], eps=config["optimizer.eps"], weight_decay=0
    )
    of, losses, norms, gaps = (
        partial(logprobs, temperature=config.get("generation.temperature", 1)),
        [],
        [],
        [],
    )
    for _, step in groupby(lines_of(run / "rollouts.jsonl"), lambda line: line["step"]):
        lines, updates, beta = list(step), [], config.get("grpo.beta", 0)
        server.load_state_dict({k: v for k, v in model.state_dict().items() if "lora_" in k}, strict=False)
        with torch.no_grad():
            fixed = [(line, of(model, line), of(server, line), of(first, line)) for line in lines]
        gaps.append(
            float(
                torch.cat([old - drew for one, old, drew, _ in fixed if one["advantage"] or beta])
                .abs()
                .mean()
            )
        )
        for _ in range(config.get("grpo.updates_per_step", 1)):
            loss = 0
            for line, old, drew, reference in fixed:
                new, advantage = of(model, line), line["advantage"]
                q, u = ((new - old).mean() if is_gspo else new - old).exp(), reference - new
                gain = torch.min(q * advantage, q.clamp(1 - low, 1 + high) * advantage)
                tokens = weigh((old - drew).exp()) * (beta * q * (u.exp() - u - 1) - gain)
                loss += (
                    tokens.mean() / len(lines) if is_gspo else tokens.sum() / sum(len(o[1]) for o in fixed)
                )
            optimizer.zero_grad()
            loss.backward()
            updates.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained, 1).item()))
            optimizer.step()
        losses.append(fmean(loss for loss, _ in updates))
        norms.append(fmean(norm for _, norm in updates))
    return oracle.Trained(losses, norms, oracle.weights_of(model)), oracle.weights_of(first), gaps


def assert_is_the_corrected_replay(config, server):
    run = config["output_dir"]
    alone = {k: v for k, v in config.items() if not k.startswith(("accelerator.", "fsdp_"))}
    still = {"optimizer.lr": 0, "generation.endpoint": None, "training.train_iters": 1}
    train(alone | still | {"output_dir": run.with_name("start")})
    steps = [line for line in oracle.read_metrics(run) if line["step"]]
    logged = ([one[f"training/{key}"] for one in steps] for key in ("total_loss", "grad_norm"))
    found = oracle.Trained(*logged, oracle.weights_of(adapted(config, run)))
    expected, start, gaps = replay(config, server.model, lambda ratio: ratio.clamp(max=2))
    oracle.assert_same_training(found, expected, start)
    assert [one["training/sampler_logprob_gap"] for one in steps] == pytest.approx(gaps, abs=1e-4)
    with pytest.raises(AssertionError):
        oracle.assert_same_training(found, *replay(config, server.model, torch.ones_like)[:2])
    return found


@slow
@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({}, 1),
        ({"fsdp_config.dp_shard_size": 2}, 2),
        ({"grpo.beta": 0.3, "grpo.updates_per_step": 2, "generation.temperature": 0.8}, 1),
        ({"grpo.loss": "gspo", "lora.use_rslora": True} | sizes(tp=2), 2),
        (sizes(pp=2), 2),
    ],
    ids=str,
)
def test_the_update_is_a_plain_replay_with_the_capped_ratio(config, inexact, keys, ranks):
    train_with_key(config := config | FAR | keys | {"generation.endpoint": inexact.url}, ranks)
    found, run = assert_is_the_corrected_replay(config, inexact), config["output_dir"]
    with pytest.raises(AssertionError):
        oracle.assert_same_training(found, *replay(config, inexact.model, lambda ratio: ratio)[:2])
    lines = lines_of(run / "rollouts.jsonl")
    assert len({tuple(line["completion_ids"]) for line in lines}) > len(lines) / 2
    assert {line["finish_reason"] for line in lines} == {"stop", "length"}
    assert all((line["completion_ids"][-1] in ENDS) == (line["finish_reason"] == "stop") for line in lines)
    assert adapters_on(inexact) == [] and not (run / "sampler").exists()
    assert not any(KEY.encode() in file.read_bytes() for file in run.rglob("*") if file.is_file())


@slow
@pytest.mark.parametrize(
    ("keys", "ranks"),
    [
        ({"grpo.tools": [f"{episodic.__file__}:double"]}, 1),
        ({"grpo.agent": f"{episodic.__file__}:agent", "fsdp_config.dp_shard_size": 2}, 2),
        ({"grpo.environment": f"{episodic.__file__}:Ledger", "grpo.loss": "gspo"}, 1),
    ],
    ids=["tools", "agent", "environment"],
)
def test_episodes_replay_too(config, caller, calling, keys, ranks, tmp_path):
    records = [{"prompt": text, "level": at % 2} for at, text in enumerate("abcd")]
    config |= FAR | keys | {"model.name_or_path": caller, "generation.endpoint": calling.url}
    config |= {"data.source": write(tmp_path / "own.jsonl", records), "generation.max_new_tokens": 70}
    config |= {"grpo.max_turns": 3, "model.chat_template_kwargs": {"drops": True}, "optimizer.lr": 0.002}
    train_with_key(config, ranks)
    assert_is_the_corrected_replay(config, calling)
    assert any(len(line["segments"]) > 1 for line in lines_of(config["output_dir"] / "rollouts.jsonl"))


@slow
def test_an_agent_that_forces_a_schema_is_told_why_not(config, exact):
    async def agent(client, record):
        turns = [{"role": "user", "content": "a"}]
        await client.chat.completions.create(
            model="m", messages=turns, response_format={"type": "json_object"}
        )

    with pytest.raises(TrainingError, match="generation.endpoint takes no schema"):
        train(config | {"generation.endpoint": exact.url, "grpo.agent": agent})


@slow
def test_held_out_answers_are_the_local_ones_and_need_no_whole_model(
    config, exact, chats, tmp_path, monkeypatch
):
    config = {k: v for k, v in config.items() if not k.startswith("grpo.")}
    data = oracle.write_chats(tmp_path / "chats.jsonl", chats)
    config |= {"data.source": data, "data.eval_fraction": 0.3, "eval.metrics": ["chrf"], "optimizer.lr": 0.1}
    config |= {"monitor.eval_answers": 1, "training.eval_steps": 2}
    runs.train(config | {"output_dir": (local := tmp_path / "local")})
    monkeypatch.delattr(sampling, "WholeModel")
    runs.train(config | {"generation.endpoint": exact.url})
    assert_same_bits(run := config["output_dir"], local)
    files = [file.relative_to(local) for file in sorted(local.glob("eval/step_*"))]
    answers = [[[line["answer"] for line in lines_of(one / file)] for file in files] for one in (run, local)]
    assert answers[0] == answers[1] and answers[0][0] != answers[0][-1]
    assert (run / "answers.json").read_text() == (local / "answers.json").read_text()


@slow
def test_on_policy_distillation_learns_what_it_would_locally(config, exact, inexact, chats, tmp_path):
    config = {k: v for k, v in config.items() if not k.startswith("grpo.")}
    config |= {
        "data.source": oracle.write_chats(tmp_path / "chats.jsonl", chats),
        "generation.temperature": 0,
    }
    config |= {"distill.teacher": str(inexact.model), "distill.on_policy": True}
    train(config | {"output_dir": tmp_path / "local"})
    train(config | {"generation.endpoint": exact.url})
    assert_same_bits(config["output_dir"], tmp_path / "local")


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_trainer_samples_between_its_gradient_and_its_update(config, exact, chats, precision, tmp_path):
    config = {k: v for k, v in config.items() if not k.startswith("grpo.")} | {
        "training.precision": precision
    }
    local, remote = (
        Trainer(nested(config | keys))
        for keys in ({}, {"generation.endpoint": exact.url, "generation.adapter_dir": str(tmp_path / "sent")})
    )
    for _ in range(2):
        for trainer in (local, remote):
            trainer.forward_backward(samples := trainer.encode({"messages": chat} for chat in chats))
            trainer.sample(["abc"], 2, 8, 0.7)
            trainer.optimizer_step()
        assert all(map(torch.equal, local.logprobs(samples), remote.logprobs(samples)))
    (name,) = adapters_on(exact)
    assert [one.name for one in (tmp_path / "sent").iterdir()] == [name]
    ((whole,),) = remote.sample(["abc"], max_new_tokens=9, temperature=0)
    assert adapters_on(exact) != [name]
    names, cut = adapters_on(exact), whole.text[2:4]
    assert remote.sample(["abc"], 1, 9, 0, stop=cut)[0][0].text == whole.text[: whole.text.index(cut)]
    assert adapters_on(exact) == names
    asked = [Prompt([5, 6]), Prompt([7])], [[[8, 9], [10]], [[11]]]
    scores = [[x for own in one._sampling.score(*asked) for x in own] for one in (local, remote)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4 if precision == "fp32" else 0.05)
    remote.remote.adapters.close()
    assert adapters_on(exact) == []


def _train_on_a_full_device(config):
    with pytest.MonkeyPatch.context() as patch:
        real = SamplingRoom.of
        patch.setattr(SamplingRoom, "of", lambda *given: SamplingRoom(1000, real(*given).copy))
        with pytest.raises(InputError, match="(?s)needs the whole model on each device.*generation.endpoint"):
            train(config | {"generation.endpoint": None})
        return _train_rank(config).status


@slow
def test_a_model_that_does_not_fit_one_device_trains_and_is_evaluated(config, exact):
    config |= {"generation.endpoint": exact.url, "fsdp_config.dp_shard_size": 2, "data.eval_fraction": 0.3}
    assert run_ranks(2, _train_on_a_full_device, config) == ["finished"] * 2
    assert "eval/reward" in oracle.read_metrics(config["output_dir"])[-1]


def after_step(number, action):
    def callback(event):
        if isinstance(event, StepEnded) and event.step == number:
            action()

    return {"training.callbacks": [callback]}


def _signal_after_step_2(pid, number, event):
    if isinstance(event, StepEnded) and event.step == 2:
        os.kill(pid, number)


@slow
@pytest.mark.parametrize(
    ("number", "ranks", "cause"),
    [(signal.SIGKILL, 2, "gives no reply"), (signal.SIGSTOP, 1, "nothing for 8 s")],
)
def test_a_server_that_dies_or_hangs_stops_the_run_at_a_whole_step(
    config, exact, number, ranks, cause, tmp_path
):
    run, config = config["output_dir"], config | {"generation.batch_size": 1}  # Batches change the rounding.
    train_with_key(config | {"output_dir": tmp_path / "whole", "generation.endpoint": exact.url}, ranks)
    with serve(exact.model, tmp_path) as doomed:
        keys = {"generation.endpoint": doomed.url, "training.timeout_seconds": 16}
        keys["training.callbacks"] = [partial(_signal_after_step_2, doomed.process.pid, number)]
        with pytest.raises(TrainingError, match=f"(?s)generation.endpoint: .*{cause}.*Step 2 is saved"):
            train_with_key(config | keys, ranks)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step_000002"]
    # What a kill leaves on a server that lives on goes too, and the user's file stays.
    (left,) = run.glob("sampler/*")
    assert ask(f"{exact.url}/load_lora_adapter", {"lora_name": left.name, "lora_path": str(left)})[0] == 200
    (run / "sampler/mine").write_text("mine")
    train_with_key(config | {"generation.endpoint": exact.url}, ranks)
    assert lines_of(run / "rollouts.jsonl") == lines_of(tmp_path / "whole/rollouts.jsonl")
    if ranks == 1:  # Two ranks' requests share the server's batches by chance.
        assert_same_bits(run, tmp_path / "whole")
    torch.testing.assert_close(*(oracle.read_run(one).weights for one in (run, tmp_path / "whole")))
    assert adapters_on(exact) == [] and [one.name for one in run.glob("sampler/*")] == ["mine"]


@slow
def test_two_runs_share_a_server_and_a_folder(config, exact, tmp_path):
    config |= {"generation.endpoint": exact.url, "generation.adapter_dir": str(tmp_path / "sent")}
    seen = []

    def other_run():
        seen.append(adapters_on(exact))
        words = arguments(config | {"output_dir": tmp_path / "other"})
        subprocess.run([sys.executable, "-m", "hp_post_train", "train", *words], check=True)
        seen.append(adapters_on(exact))
        seen.append([one.name for one in (tmp_path / "sent").iterdir()])

    assert train(config | after_step(1, other_run)).status == "finished"
    assert len(seen[0]) == 1 and seen == seen[:1] * 3


@contextmanager
def in_between(url, edit):
    """Yield the address of a server that changes each request for a completion, and hides that."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*ask(url + self.path.removeprefix("/v1")))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, text = ask(url + self.path.removeprefix("/v1"), body | edit(self.path, body))
            is_answer = status == 200 and "model" in body
            self.reply(status, json.dumps(json.loads(text) | {"model": body["model"]}) if is_answer else text)

        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@slow
def test_no_setting_is_left_to_a_servers_defaults(config, exact):
    """`serve` refuses each of these values, which vLLM may take from the model's files."""
    defaults = {
        "top_k": 2,
        "min_p": 0.3,
        "repetition_penalty": 2,
        "presence_penalty": 1,
        "watermarking": True,
    }
    defaults |= {"frequency_penalty": 1, "top_p": 0, "temperature": -1, "max_tokens": 0}
    with in_between(exact.url, lambda _, body: defaults | body if "prompt" in body else {}) as url:
        assert train(config | {"generation.endpoint": url}).status == "finished"


def without_mlps(folder):
    file = folder / "adapter_model.safetensors"
    save_file({key: one.clone() for key, one in load_file(file).items() if ".mlp." not in key}, file)


@slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("base answers", "leaves out some or all of an adapter"),
        ("skips layers", "leaves out some or all of an adapter"),
        ("keeps a version", r"(?s)does not compute with the adapter.*Step \d is saved"),
        ("raw", "--logprobs-mode processed_logprobs"),
        ("short", "ended an answer after 3 of"),
        ("no ids", "return_token_ids"),
        ("other folder", r"(?s)adapter was not loaded.*must see"),
    ],
)
def test_a_server_that_is_not_what_it_seems_is_found_out(config, exact, fault, cause, tmp_path):
    loads = []

    def edit(path, body):
        if "lora_path" in body:
            loads.append(shutil.copytree(body["lora_path"], tmp_path / body["lora_name"]))
            if fault == "skips layers":
                without_mlps(loads[-1])
            paths = {"keeps a version": loads[:2][-1], "other folder": tmp_path / "none"}
            return {"lora_path": str(paths.get(fault, loads[-1]))}
        changes = {
            "base answers": {"model": exact.model.name},
            "raw": {"temperature": 1},
            "short": {"max_tokens": 3},
            "no ids": {"return_token_ids": False},
        }
        return changes.get(fault, {}) if "prompt" in body else {}

    with in_between(exact.url, edit) as url, pytest.raises(TrainingError, match=cause):
        train(config | {"generation.endpoint": url, "generation.temperature": 0.9, "optimizer.lr": 0.05})


@slow
def test_another_base_a_wrong_key_and_a_short_context_are_refused(config, inexact, monkeypatch):
    config["generation.endpoint"] = inexact.url
    with pytest.raises(InputError, match="holds .* tokens, and a prompt with its answer may have"):
        train(config | {"generation.max_new_tokens": 100_000})
    with monkeypatch.context() as patch:
        patch.setenv("HP_API_KEY", KEY)
        patch.delenv("HP_SAMPLER_KEY")
        with pytest.raises(InputError, match="Put its key in HP_SAMPLER_KEY"):
            train(config)
    assert not config["output_dir"].exists()
    with pytest.raises(TrainingError, match="is not the model that is trained"):
        train(config)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"lora.rank": 0}, "trains the weights themselves"),
        ({"lora.also_train": ["norm"]}, "lora.also_train trains whole modules"),
        ({"model.new_tokens": ["<new>"], "data.system": "<new>"}, "the rows of tokens"),
        ({"password": "me:secret@"}, "use HP_SAMPLER_KEY"),
        pytest.param({}, "gives no reply", marks=slow),
    ],
)
def test_what_a_server_cannot_be_sent_is_refused_before_the_weights_load(config, nobody, keys, cause):
    config |= keys
    config["generation.endpoint"] = nobody.replace("//", "//" + config.pop("password", ""))
    with pytest.raises(InputError, match=cause):
        train(config)
    assert not config["output_dir"].exists()


@slow
def test_plan_and_verify_need_no_server_and_no_room_for_a_copy(config, nobody, capsys):
    given = arguments(config | {"generation.endpoint": nobody})
    assert command("verify", *given) == 0
    capsys.readouterr()
    assert command("plan", "--json", *given) == 0
    assert json.loads(capsys.readouterr().out)["candidates"][0]["sampling_memory_gb"] == 0


@slow
def test_a_full_queue_is_waited_out(models, monkeypatch):
    monkeypatch.setattr(api, "_RETRIES", 0)  # The library's own would hide the client's.
    with server_of(models(), "generation.batch_size=2", max_queue=0) as server:
        client = VllmClient(f"http://127.0.0.1:{server.port}", "HP_SAMPLER_KEY", 30, ("url", "seconds"))
        engine = server.dispatcher.engine
        sampler = RemoteSampler(client, engine.model.config, engine.tokenizer)
        sampler.model = client.names().base
        assert [len(one.token_ids) for one in sampler.sample([[5, 6]], 6, 4)[0]] == [4] * 6


def saved_adapter(model, folder, seed, **options):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", init_lora_weights=False, **options)
    get_peft_model(oracle.load(model), config).save_pretrained(folder)
    return PeftModel.from_pretrained(oracle.load(model), folder)


@slow
@pytest.mark.parametrize(("family", "precision"), [("llama", "fp32"), ("llama", "bf16"), ("gpt2", "fp32")])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_serve_answers_each_request_with_its_own_adapter(models, family, precision, tmp_path):
    plain = {name: saved_adapter(models(family), tmp_path / name, seed) for seed, name in enumerate("ab")}
    plain[models(family).name] = oracle.load(models(family))
    with server_of(
        models(family), f"training.precision={precision}", adapters=tmp_path, max_queue=32
    ) as server:
        for name in "ab":
            body = {"lora_name": name, "lora_path": str(tmp_path / name)}
            assert server.send(body, "/v1/load_lora_adapter").getresponse().status == 200

        def error_of(name):
            body = {"model": name, "prompt": list(range(5, 45)), "max_tokens": 30, "temperature": 0.7}
            body |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True}
            (choice,) = server.ask(body, "/v1/completions")[1]["choices"]
            line = {"prompt_ids": body["prompt"], "completion_ids": choice["token_ids"]}
            found = torch.tensor(choice["logprobs"]["token_logprobs"])
            return {one: (logprobs(plain[one], line, 0.7) - found).abs().mean().item() for one in plain}

        with ThreadPoolExecutor(9) as pool:
            for name, errors in zip([*plain] * 6, pool.map(error_of, [*plain] * 6), strict=True):
                own = errors.pop(name)
                assert own < (1e-4 if precision == "fp32" else min(errors.values()) / 4)


def test_serve_loads_adapters_only_when_told_and_only_from_its_folder(models, tmp_path):
    (root := tmp_path / "root").mkdir()
    for folder in (root / "good", tmp_path / "outside"):
        saved_adapter(models(), folder, 0)
    saved_adapter(models(), root / "whole", 0, modules_to_save=["norm"])
    saved_adapter(models(hidden_size=64), root / "wider", 0)
    (root / "link").symlink_to(tmp_path / "outside")
    (shutil.copytree(root / "good", root / "broken") / "adapter_model.safetensors").write_text("no")

    def post(route, headers=(("Authorization", "Bearer k"),), **body):
        return server.send(body, f"/v1/{route}", **dict(headers)).getresponse().status

    load = partial(post, "load_lora_adapter", lora_name="a")
    with server_of(models(), key="k") as server:
        assert load(lora_path=str(root / "good")) == 404
    with server_of(models(), key="k", adapters=root) as server:
        assert load(lora_path="good", headers=()) == 401
        for path in (str(tmp_path / "outside"), "../outside", "link", "whole", "wider", "broken", "\0"):
            assert load(lora_path=path) == 400, path
        assert post("completions", model="a", prompt=[5], max_tokens=1) == 404
        assert [load(lora_path="good") for _ in range(2)] == [200, 400]
        assert post("completions", model="a", prompt=[5], max_tokens=1) == 200
        assert [post("unload_lora_adapter", lora_name="a") for _ in range(2)] == [200, 404]
        assert post("completions", model="a", prompt=[5], max_tokens=1) == 404
