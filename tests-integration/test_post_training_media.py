"""Preferences, GRPO and distillation on images and video, against their formulas in plain transformers."""

import base64
import copy
import io
import json
import re
import shutil
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoProcessor

import episodic
import hp_post_train
import hp_vlm_sft
import post_training
import runs
from hp_base import cache_root
from hp_eval import Judge, RewardModel
from hp_testkit import oracle, vision
from hp_testkit.cuda import needs_emulator, run_on
from hp_trainer import InputError, TrainingError
from post_training import KEYS, assert_follows, command, preference_loss, train, write
from runs import arguments, assert_same_bits, lines_of, sizes

slow = partial(pytest.param, marks=pytest.mark.slow)
FAMILIES, GROUP = ("idefics3", "qwen3_vl", "gemma3"), 3


@pytest.fixture(scope="session")
def vlms(tmp_path_factory):
    return cache(lambda family, _=0: vision.save_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def config(config):
    shutil.rmtree(cache_root() / "reference", ignore_errors=True)
    return config | {"optimizer.lr": 0.005, "training.micro_batch_tokens": 500}


def said(text):
    return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]


@pytest.fixture
def mixed(vlms, config, tmp_path, monkeypatch):
    """Points `config` at a family, and at records of LLaMA-Factory's shape. Returns them as typed turns."""

    def use(family, method):
        file, chats = vision.write_mixed_records(tmp_path, video=family in vision.WITH_VIDEO)
        text = file.read_text()
        rows = json.loads(text) if text.startswith("[") else list(map(json.loads, text.splitlines()))
        pairs = []
        for at, (row, chat) in enumerate(zip(rows, chats, strict=True)):
            worse, good = "hgfedcba"[at % 5 :], at % 3 != 1
            pair = {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": said(worse)}
            pairs.append(pair | {"completion": chat[-1:], "label": good})
            if method == "kto":
                row["label"] = good
            elif method in (*KEYS, "reward"):
                row |= {"chosen": row["conversations"].pop(), "rejected": {"from": "gpt", "value": worse}}
        config.update(
            {"model.name_or_path": vlms(family), "data.source": write(tmp_path / "rows.jsonl", rows)}
        )
        config.update({f"preference.{key}": value for key, value in KEYS.get(method, {}).items()})
        if method == "grpo":
            keys = {"grpo.rewards": [f"{__file__}:parity"], "grpo.group_size": GROUP, "grpo.beta": 0.3}
            config.update(keys | {"generation.max_new_tokens": 6})
        elif method not in ("dpo", "kto"):
            config["method"] = method
        monkeypatch.setattr(post_training, "logprob", partial(logprob, vlms(family)))
        return pairs

    return use


def parity(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def last_answer(folder, chat):
    """Return a conversation as the processor gives it, and where its last answer begins and ends."""
    if (key := (folder, repr(chat))) not in _DOCUMENTS:
        _DOCUMENTS[key] = vision.as_documents(folder, [chat])[0], chat  # A repr holds the images' addresses.
    document = _DOCUMENTS[key][0]
    targets = document.weights.nonzero()[:, 0].tolist()
    return document, max(at for at in targets if at - 1 not in targets), targets[-1] + 1


_DOCUMENTS = {}


def rows_after(model, document, start, answer):
    """Return the log-probabilities of all tokens at each place of an answer to the document's prompt."""
    ids, given = torch.cat([document.ids[:start], torch.as_tensor(answer)]), {}
    for name, value in document.media.items():
        if name.endswith("type_ids"):
            given[name] = torch.nn.functional.pad(value[:, :start], (0, len(answer)))
        elif name != "attention_mask":
            given[name] = value
    return model(input_ids=ids[None], **given).logits[0, start - 1 : -1].double().log_softmax(-1)


def logprob(folder, model, prompt, answer):
    document, start, end = last_answer(folder, prompt + answer)
    ids = document.ids[start:end]
    return rows_after(model, document, start, ids)[range(len(ids)), ids].sum(), len(ids)


def plain_model(config):
    model = oracle.load(config["model.name_or_path"])
    model.get_encoder("image").requires_grad_("model.freeze" in config)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_preferences_follow_the_formula(method, family, ranks, mixed, config):
    """One process has the tower frozen, as by default, and two ranks train it."""
    records = mixed(family, method)
    config |= {"model.freeze": []} if ranks > 1 else {}
    train(config := config | {"training.epochs": 2}, ranks)
    assert_follows(config, records, partial(preference_loss, method), plain_model(config))
    if method == "kto":  # Only a baseline above 0 shows the images of the mismatched samples.
        assert oracle.read_metrics(config["output_dir"])[-3]["training/kl"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "family", "axis"),
    [
        ("dpo", "qwen3_vl", "cp"),
        ("dpo", "idefics3", "pp"),
        ("kto", "gemma3", "tp"),
        ("kto", "qwen3_vl", "pp"),
    ],
)
def test_preferences_follow_the_formula_on_each_axis(method, family, axis, mixed, config):
    records = mixed(family, method)
    train(config := config | sizes(**{axis: 2}), 2)
    assert_follows(config, records, partial(preference_loss, method), plain_model(config))


@pytest.mark.slow
def test_trls_shape_and_a_reference_of_its_own_follow_the_formula(vlms, mixed, config, tmp_path):
    records, rows = mixed("llava", "ipo"), []
    for at, record in enumerate(records):
        prompt, images = copy.deepcopy(record["prompt"]), []
        for part in (part for turn in prompt for part in turn["content"] if part["type"] == "image"):
            images.append(f"trl_{at}_{len(images)}.png")
            part.pop("image").save(tmp_path / images[-1])
            part["text"] = None
        rows.append({"images": images, "prompt": prompt} | {k: record[k] for k in ("chosen", "rejected")})
    other = changed_copy(config["model.name_or_path"], tmp_path / "other")
    config |= {"data.source": write(tmp_path / "trl.jsonl", rows), "preference.reference": other}
    train(config)
    assert_follows(config, records, lambda _: preference_loss("ipo", oracle.load(other)), plain_model(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "axis"),
    [
        # These are all that transformers has a classifier for.
        *((family, ranks, "") for family in ("gemma3", "qwen3_5", "qwen4") for ranks in (1, 2)),
        ("gemma3", 2, "cp"),
        ("gemma3", 2, "pp"),
        ("qwen3_5", 2, "tp"),
    ],
)
def test_a_reward_model_follows_the_formula_and_loads_with_its_tower(
    family, ranks, axis, mixed, config, tmp_path
):
    records, folder = mixed(family, "reward"), config["model.name_or_path"]
    train(config | (sizes(**{axis: 2}) if axis else {}), ranks)
    train(config | {"output_dir": tmp_path / "start", "optimizer.lr": 0, "training.train_iters": 1})
    model, found = (
        AutoModelForSequenceClassification.from_pretrained(run / "model", attn_implementation="eager")
        for run in (tmp_path / "start", config["output_dir"])
    )
    model.model.get_submodule("visual" if "qwen" in family else "vision_tower").requires_grad_(False)
    # The export names a pad token, whose row would get no gradient.
    model.get_input_embeddings().padding_idx = oracle.load(folder).get_input_embeddings().padding_idx

    def score(model, chat):
        ids, _, media = last_answer(folder, chat)[0]
        return model(input_ids=ids[None], **media).logits[0, 0]

    def loss(model, pairs):
        margins = [
            score(model, p["prompt"] + p["chosen"]) - score(model, p["prompt"] + p["rejected"]) for p in pairs
        ]
        return -torch.stack(margins).sigmoid().log().mean()

    start, rates = oracle.weights_of(model), {"lr": config["optimizer.lr"], "eps": config["optimizer.eps"]}
    expected = oracle.train_plainly(model, [records[:5], records[5:10], records[10:]], loss=loss, **rates)
    steps = [line for line in oracle.read_metrics(config["output_dir"]) if line["step"]]
    logged = ([step[f"training/{key}"] for step in steps] for key in ("total_loss", "grad_norm"))
    oracle.assert_same_training(oracle.Trained(*logged, oracle.weights_of(found)), expected, start)

    scored = hp_post_train.evaluate(config["output_dir"], data=config["data.source"])
    lines = [json.loads(line) for line in Path(scored["answers"]).read_text().splitlines()]
    rejected = [score(found, pair["prompt"] + pair["rejected"]).item() for pair in records]
    assert [line["rejected"] for line in lines] == pytest.approx(rejected, rel=1e-3, abs=1e-6)

    # As a reward, it is given what any reward is.
    shown = [at for at, pair in enumerate(records) if "'video'" not in repr(pair)]
    turns = [records[at]["prompt"] for at in shown]

    def tagged(turn):
        return turn | {"content": "".join(part.get("text", "<image>") for part in turn["content"])}

    rewards = RewardModel(str(config["output_dir"]), torch.device("cpu"))(
        [list(map(tagged, own)) for own in turns],
        [records[at]["rejected"][0]["content"][0]["text"] for at in shown],
        images=[[p["image"] for t in own for p in t["content"] if "image" in p] for own in turns],
    )
    assert rewards == pytest.approx([rejected[at] for at in shown], rel=1e-3, abs=1e-6)


@pytest.mark.slow
def test_a_reward_model_sees_the_images_outside_grpo(vlms, mixed, config, tmp_path, capsys):
    records, run = mixed("idefics3", "distill"), config["output_dir"]
    folder = shutil.copytree(vlms("gemma3"), tmp_path / "grader")
    grader = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    grader.save_pretrained(folder)
    rows = lines_of(config["data.source"])
    write(config["data.source"], rows[3:6])
    scoring = {"eval.metrics": [f"model:{folder}"], "generation.max_new_tokens": 3}
    keys = {"distill.teacher": vlms("idefics3"), "data.eval_source": write(tmp_path / "eval.jsonl", rows[:3])}
    train(config | keys | scoring)
    in_training = set((run / "eval").glob("*.jsonl"))
    assert command("eval", run, "--no-base", *arguments(scoring)) == 0
    files = set((run / "eval").glob("*.jsonl"))
    assert set() < in_training < files
    for file in files:
        for record, line in zip(records[:3], lines_of(file), strict=True):
            ids, _, media = vision.as_documents(folder, [record["prompt"] + said(line["answer"])])[0]
            expected = grader(input_ids=ids[None], **media).logits.item()
            assert line["scores"]["grader"] == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert "cannot see" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_grader_that_cannot_see_says_so_once(models, tmp_path, capsys):
    folder = shutil.copytree(models(), tmp_path / "blind")
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    episode = [{"role": "tool", "content": "<image>"}, {"role": "assistant", "content": "b"}]
    for function, prompt, answer in [
        (RewardModel(str(folder), torch.device("cpu")), "<video>a", "b"),
        (Judge(lambda requests, _: [1.0] * len(requests), "Be right."), "a", episode),
    ]:
        function(["a"], ["<image>"], references=[None])
        assert "cannot see" not in capsys.readouterr().err
        for _ in range(2):
            function([prompt], [answer], references=[None])
        assert capsys.readouterr().err.count("cannot see") == 1


def changed_copy(folder, to):
    model, noise = oracle.load(shutil.copytree(folder, to)), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=noise)
    model.save_pretrained(to)
    return to


def rollouts_of(run):
    return [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]


def assert_replay_gives_the_weights(config, logprobs):
    """`logprobs(model, line)` returns those of a rollout's own tokens."""
    run, model = config["output_dir"], plain_model(config)
    first, steps = (
        copy.deepcopy(model),
        [list(some) for _, some in groupby(rollouts_of(run), lambda x: x["step"])],
    )

    def loss(model, lines):
        total = 0
        for at, line in enumerate(lines):
            group = [other["reward"] for other in lines[at - at % GROUP :][:GROUP]]
            advantage, new = (line["reward"] - fmean(group)) / (stdev(group) + 1e-4), logprobs(model, line)
            ratio, u = (new - new.detach()).exp(), logprobs(first, line).detach() - new
            total = total + (ratio * (config["grpo.beta"] * (u.exp() - u - 1) - advantage)).sum()
        return total / sum(len(line["completion_ids"]) for line in lines)

    expected = oracle.train_plainly(
        model, steps, loss=loss, lr=config["optimizer.lr"], eps=config["optimizer.eps"]
    )
    oracle.assert_same_training(oracle.read_run(run), expected, oracle.weights_of(first))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        *((family, 1, {}) for family in vision.FAMILIES),
        *((family, 2, {"model.freeze": []}) for family in FAMILIES),
        ("qwen3_vl", 2, {}),
        ("idefics3", 2, sizes(tp=2)),
        ("gemma3", 2, sizes(cp=2)),
        ("qwen3_vl", 2, sizes(pp=2)),
    ],
    ids=str,
)
def test_replaying_the_rollouts_with_their_images_gives_the_weights(family, ranks, keys, mixed, config):
    records = mixed(family, "grpo")
    train(config := config | keys, ranks)
    folder = config["model.name_or_path"]
    ids = AutoConfig.from_pretrained(folder)
    banned = list({ids.image_token_id, getattr(ids, "video_token_id", None)} - {None})

    def rows(model, line):
        record = records[line["record"]]
        document, start, _ = last_answer(folder, record["prompt"] + record["chosen"])
        assert document.ids[:start].tolist() == line["prompt_ids"]
        return rows_after(model, document, start, line["completion_ids"])

    assert_replay_gives_the_weights(
        config,
        lambda model, line: rows(model, line)[range(len(line["completion_ids"])), line["completion_ids"]],
    )
    # The sampler saw the same images, and could draw all tokens but theirs.
    model, lines = plain_model(config), [one for one in rollouts_of(config["output_dir"]) if one["step"] == 1]
    drawn = (
        torch.cat([rows(model, line) for line in lines]).index_fill(1, torch.tensor(banned), -1e4).softmax(-1)
    )
    logged = next(one for one in oracle.read_metrics(config["output_dir"]) if one["step"] == 1)
    assert logged["training/entropy"] == pytest.approx(
        torch.special.entr(drawn).sum(-1).mean().item(), abs=1e-4
    )


@pytest.mark.parametrize(("family", "ranks"), [slow("idefics3", 1), slow("qwen3_vl", 2)])
def test_the_teacher_sees_the_images_too(family, ranks, mixed, config, tmp_path):
    records, folder = mixed(family, "distill"), config["model.name_or_path"]
    config["distill.teacher"] = changed_copy(folder, tmp_path / "teacher")
    train(config, ranks)
    teacher = oracle.load(config["distill.teacher"])

    def loss(model, documents):
        total = 0
        for ids, weights, media in documents:
            s, t = (
                m(input_ids=ids[None], **media).logits[0, :-1].double().log_softmax(-1)
                for m in (model, teacher)
            )
            total = total + (t.exp() * (t - s)).sum(-1) @ weights[1:].double()
        return total / sum(one.weights.sum() for one in documents)

    teacher.requires_grad_(False)
    documents = vision.as_documents(folder, [one["prompt"] + one["chosen"] for one in records])
    assert_follows(config, documents, lambda _: loss, plain_model(config))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "family", "precision", "keys"),
    [
        ("dpo", "idefics3", "bf16", {}),
        ("kto", "qwen3_vl", "bf16", {"lora.rank": 2}),
        ("grpo", "gemma3", "bf16", {"model.freeze": []}),
        ("grpo", "qwen3_vl", "bf16", {"lora.rank": 2}),
        ("distill", "idefics3", "fp32", {"distill.on_policy": True, "generation.max_new_tokens": 6}),
    ],
    ids=str,
)
def test_verify_compares_every_gradient(method, family, precision, keys, mixed, config, tmp_path):
    mixed(family, method)
    if method == "distill":
        config["distill.teacher"] = changed_copy(config["model.name_or_path"], tmp_path / "teacher")
    assert command("verify", "--precision", precision, *arguments(config | keys)) == 0


@pytest.fixture
def tower_runs():
    seen = []

    def count(module, *_):
        if type(module).__name__ == "Idefics3VisionEmbeddings" and module.patch_embedding.weight.is_cpu:
            seen.append(1)

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield seen


@pytest.mark.parametrize(
    ("method", "keys", "expected"),
    [
        ("dpo", {"lora.rank": 2}, 6),
        slow("dpo", {}, 6),  # The reference of all steps comes first.
        slow("dpo", {"lora.rank": 2, "model.tower_cache_gb": 0}, 12),
        slow("simpo", {"model.freeze": []}, 6),
        slow("kto", {"lora.rank": 2}, 6),
        slow("grpo", {"grpo.updates_per_step": 2}, 6),
        slow("grpo", {"lora.rank": 2}, 6),
    ],
    ids=str,
)
def test_each_of_six_images_goes_through_the_tower_once(method, keys, expected, mixed, config, tower_runs):
    mixed("idefics3", method)
    train(config | keys | {"training.micro_batch_tokens": "auto"})
    assert len(tower_runs) == expected


@pytest.mark.slow
def test_the_references_cache_tells_processors_apart(mixed, config, tmp_path):
    mixed("idefics3", "dpo")
    config |= {"training.train_iters": 1}
    for name, keys in {"first": {}, "second": {"data.processor": {"image_mean": [0.1, 0.1, 0.1]}}}.items():
        train(config | keys | {"output_dir": tmp_path / name})
        assert oracle.read_metrics(tmp_path / name)[-1]["training/reward_margin"] == pytest.approx(
            0, abs=1e-5
        )


@pytest.mark.slow
def test_text_alone_leaves_the_tower_out_and_a_resume_does_not_choose_again(vlms, mixed, config, tmp_path):
    mixed("gemma3", "dpo")
    config |= {"data.on_error": "skip", "training.global_batch_size": 2}
    rows = [json.loads(line) for line in config["data.source"].read_text().splitlines()]
    texts = [row for row in rows if not any(key.startswith("image") for key in row)]
    write(config["data.source"], texts)
    train(config | {"output_dir": tmp_path / "whole", "data.media": False})
    train(config | {"training.stop_at_step": 1})
    write(config["data.source"], [*texts, rows[0]])  # as an earlier release would have skipped it
    train(config)
    assert_same_bits(config["output_dir"], tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kto", "grpo"])
def test_a_streamed_run_resumes_and_the_commands_open_it(method, mixed, config, tmp_path, capsys):
    mixed("idefics3", method)
    run, data = config["output_dir"], config["data.source"]
    config |= {"data.streaming": True, "training.train_iters": 2, "lora.rank": 2}
    train(config | {"output_dir": tmp_path / "whole"})
    train(config | {"training.stop_at_step": 1})
    train(config)
    assert_same_bits(run, tmp_path / "whole")
    image, short = next(tmp_path.glob("*.png")), "generation.max_new_tokens=3"
    assert command("chat", run, "--image", image, "--prompt", "abc", short) == 0
    assert command("export", run, "--step", 2, "--to", tmp_path / "exported") == 0
    assert AutoProcessor.from_pretrained(tmp_path / "exported").image_processor
    capsys.readouterr()
    assert command("eval", run, "--data", data, "--json", short, "eval.metrics=[chrf]") == 0
    assert json.loads(capsys.readouterr().out)["records"]


def test_a_server_is_refused_as_the_sampler_of_images(mixed, config):
    mixed("idefics3", "grpo")
    with pytest.raises(InputError, match="this run's prompts have images"):
        train(config | {"lora.rank": 2, "generation.endpoint": "http://127.0.0.1:9"})


def test_a_text_model_is_refused_images(mixed, config, models):
    mixed("idefics3", "dpo")
    with pytest.raises(InputError, match="hp-post-train with a vision-language model"):
        train(config | {"model.name_or_path": models()})


def test_rewards_get_the_images_and_the_report_shows_them(mixed, config):
    records, seen = mixed("idefics3", "grpo"), {}

    def looking(images, prompts, completion_ids, **_):
        seen.update((json.dumps(prompt), own) for prompt, own in zip(prompts, images, strict=True))
        return parity(completion_ids)

    rows = config["data.source"].read_text().splitlines(keepends=True)
    (held_out := config["data.source"].with_name("eval.jsonl")).write_text(rows[1])
    config["data.source"].write_text("".join([rows[0], rows[2]]))
    train(config | {"grpo.rewards": [looking], "data.eval_source": held_out})
    expected = [
        [part["image"].tobytes() for turn in one["prompt"] for part in turn["content"] if "image" in part]
        for one in records[:3]
    ]
    assert sorted([image.tobytes() for image in own] for own in seen.values()) == sorted(expected)
    page = (config["output_dir"] / "report.html").read_text()
    shown = [Image.open(io.BytesIO(base64.b64decode(one))) for one in re.findall('base64,([^"]+)"', page)]
    assert [one.size for one in shown] == [one.size for one in max(seen.values(), key=len)]
    assert len(shown) == 2 and "img-src data:" in page


@pytest.mark.slow
@pytest.mark.parametrize("mode", [0o600, 0o644], ids=oct)
def test_the_report_is_no_more_readable_than_its_images(mode, mixed, config, tmp_path):
    mixed("idefics3", "grpo")
    for image in tmp_path.glob("*.png"):
        image.chmod(mode)
    run = config["output_dir"]
    train(config | {"data.eval_source": config["data.source"], "training.train_iters": 1})
    files = [run / "report.html", run / "eval" / "scores.json"]
    assert [file.stat().st_mode & 0o777 for file in files] == [mode] * 2
    assert command("eval", run) == 0
    assert [file.stat().st_mode & 0o777 for file in files] == [mode] * 2


PARTS = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
TEMPLATE = episodic.TEMPLATE.replace("{{ m.content }}", PARTS)


def double(x: int) -> list:
    """Double a number.

    Args:
        x: The number.
    """
    return [{"type": "image", "image": vision.picture(16, 16, x)}, {"type": "text", "text": "!"}]


@pytest.fixture(scope="module")
def looker(tmp_path_factory):
    """A tiny LLaVA that calls `double`, and answers with a digit."""
    folder = tmp_path_factory.mktemp("looker")
    model = vision.save_tiny_vlm(folder / "base", "llava", hidden_size=64)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    vision.picture(16, 16, 9).save(folder / "a.png")

    def lesson(at):
        call = {"function": {"name": "double", "arguments": {"x": 1 + at % 3}}}
        turns = [("user", "<image>a" if at % 2 else "a"), ("assistant", ""), ("tool", "<image>!")]
        turns = [{"role": role, "content": text} for role, text in [*turns, ("assistant", str(at % 5))]]
        turns[1]["tool_calls"] = [call]
        return {"messages": turns, "tools": [episodic.SCHEMA], "images": ["a.png"] * (1 + at % 2)}

    keys = {"model.name_or_path": model, "data.source": write(folder / "data.jsonl", map(lesson, range(30)))}
    keys |= {"output_dir": folder / "run", "training.epochs": 20, "training.global_batch_size": 6}
    runs.train(
        keys | {"optimizer.lr": 0.01, "data.eval_fraction": 0, "data.labels": "off"}, app=hp_vlm_sft.APP
    )
    return folder / "run" / "model"


@pytest.fixture
def episodes(config, looker, tmp_path):
    vision.picture(16, 16, 9).save(tmp_path / "a.png")
    records = [{"prompt": "a", "image": "a.png"}, {"prompt": "a"}]
    return config | {
        "model.name_or_path": looker,
        "data.source": write(tmp_path / "prompts.jsonl", records),
        "grpo.rewards": [f"{__file__}:parity"],
        "grpo.tools": [f"{__file__}:double"],
        "grpo.group_size": GROUP,
        "grpo.beta": 0.3,
        "grpo.max_turns": 2,
        "generation.max_new_tokens": 50,
        "training.epochs": 2,
        "optimizer.lr": 0.0005,
    }


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_tools_image_is_seen_in_sampling_and_in_the_update(ranks, episodes, looker):
    train(episodes, ranks)
    processor, counts = AutoProcessor.from_pretrained(looker), set()

    def logprobs(model, line):
        calls = line["messages"][1].get("tool_calls", []) if len(line["messages"]) > 2 else []
        results = zip(calls, line["messages"][2:], strict=False)
        seeds = [9] * (line["record"] == 0)
        seeds += [
            call["function"]["arguments"]["x"] for call, turn in results if turn["content"] == "<image>!"
        ]
        found = []
        for segment in line["segments"]:
            ids, sampled = torch.tensor(segment["token_ids"]), torch.tensor(segment["sampled"]).bool()
            images = [
                vision.picture(16, 16, x) for x in seeds[: (ids == processor.image_token_id).sum() // 16]
            ]
            pixels = processor.image_processor(images, return_tensors="pt") if images else {}
            rows = model(input_ids=ids[None], **pixels).logits[0, :-1].double().log_softmax(-1)
            found.append(rows[range(len(rows)), ids[1:]][sampled[1:]])
            counts.add((line["record"], len(images)))
        return torch.cat(found)

    assert_replay_gives_the_weights(episodes, logprobs)
    assert {(0, 2), (1, 1)} <= counts
    assert oracle.read_metrics(episodes["output_dir"])[-1]["training/sampler_logprob_gap"] < 1e-3
    assert command("verify", *arguments(episodes)) == 0


async def showing(client, record):
    vision.picture(16, 16, 9).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": record["prompt"]}]
    await client.chat.completions.create(model="any", messages=[{"role": "user", "content": parts}])


@pytest.mark.slow
def test_an_agents_image_is_trained_on(episodes, looker):
    write(episodes["data.source"], [{"prompt": "a"}, {"prompt": "b"}])
    keys = {"grpo.tools": [], "grpo.agent": f"{__file__}:showing", "data.media": True}
    train(episodes := episodes | keys | {"generation.max_new_tokens": 6, "generation.temperature": 3})
    pixels = AutoProcessor.from_pretrained(looker).image_processor(
        vision.picture(16, 16, 9), return_tensors="pt"
    )

    def logprobs(model, line):
        ids, own = torch.tensor([line["prompt_ids"] + line["completion_ids"]]), line["completion_ids"]
        logits = model(input_ids=ids, **pixels).logits[0, -len(own) - 1 : -1].double() / 3
        return logits.log_softmax(-1)[range(len(own)), own]

    assert_replay_gives_the_weights(episodes, logprobs)


@pytest.mark.slow
def test_a_trial_of_episodes_keeps_an_image_whole_where_the_context_is_short(mixed, config, tmp_path):
    mixed("llava", "grpo")
    write(config["data.source"], [{"prompt": "a", "image": "0_0.png"}])
    keys = {"grpo.agent": f"{__file__}:showing", "data.max_seq_len": 64, "generation.max_new_tokens": 52}
    assert command("verify", *arguments(config | keys)) == 0


@pytest.mark.slow
def test_a_tools_image_that_the_model_would_not_see_stops_the_run(episodes, looker, tmp_path):
    blind = shutil.copytree(looker, tmp_path / "blind")
    (blind / "chat_template.jinja").write_text(
        TEMPLATE.replace("== 'image'", "== 'image' and m.role != 'tool'")
    )
    with pytest.raises(TrainingError, match="cannot be shown the image of the tool double"):
        train(episodes | {"model.name_or_path": blind})


@pytest.mark.slow
def test_a_tools_image_stops_a_run_on_text(episodes, caller, tmp_path):
    write(episodes["data.source"], [{"prompt": "a"}, {"prompt": "b"}])
    with pytest.raises(TrainingError, match="returned an image, and this run reads only text"):
        train(episodes | {"model.name_or_path": caller, "generation.max_new_tokens": episodic.MOST})


@pytest.mark.slow
def test_plan_counts_the_tower_s_results_that_a_step_keeps(config, mixed, capsys, monkeypatch):
    mixed("idefics3", "dpo")
    monkeypatch.setattr("hp_trainer.plan.report.process_memory", lambda: 0)

    def host_memory(keys):
        capsys.readouterr()
        keys = config | {"training.device": "auto"} | keys
        assert command("plan", *arguments(keys), "--device-memory", "80GB", "--json") == 0
        return json.loads(capsys.readouterr().out)["host_memory_gb"]

    assert host_memory({}) - host_memory({"model.tower_cache_gb": 0}) == pytest.approx(1)


@pytest.mark.cards
@needs_emulator
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_cards_sampler_and_update_see_the_same_images(family, mixed, config):
    mixed(family, "grpo")
    run_on("H100", train, config | {"lora.rank": 2, "training.train_iters": 1})
    step = oracle.read_metrics(config["output_dir"])[-1]
    assert step["training/grad_norm"] > 0 and step["training/sampler_logprob_gap"] < 0.05
