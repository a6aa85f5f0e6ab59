"""Preference tuning and distillation as their formulas have them, in plain transformers on one process."""

import copy
import json
import random
from dataclasses import replace

import torch
import torch.nn.functional as F
from peft import PeftModel

import hp_post_train
import runs
from hp_testkit import oracle

# Each of a method's keys has another value than its default.
KEYS = {
    "dpo": {"beta": 0.3, "label_smoothing": 0.1, "sft_weight": 0.2},
    "ipo": {"beta": 0.7},
    "simpo": {"beta": 1.5, "margin": 0.3, "sft_weight": 0.1},
    "orpo": {"beta": 0.4},
    "kto": {"beta": 0.2, "good_weight": 1.5, "bad_weight": 0.8},
}


def train(config, ranks=1):
    return runs.train(config, ranks, hp_post_train.APP)


def command(*words):
    return runs.command(*words, app=hp_post_train.APP)


def make_pairs(count=11):
    """Some have earlier assistant turns, answers that begin alike, or one answer that begins the other."""
    rng, pairs = random.Random(1), []
    for index, chat in enumerate(oracle.make_chats(count)):
        *prompt, chosen = chat
        other = "".join(rng.choices("abcdefgh", k=rng.randint(1, 12)))
        other = [other, chosen["content"][:6] + other, chosen["content"] + other][index % 3]
        pairs.append({"prompt": prompt, "chosen": [chosen], "rejected": [chosen | {"content": other}]})
    return pairs


def as_labelled(pairs):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": index % 3 != 1}
        for index, pair in enumerate(pairs)
    ]


def write(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def with_method(config, method, folder):
    """Return the config for a method, and its records."""
    records = as_labelled(make_pairs()) if method == "kto" else make_pairs()
    keys = {f"preference.{key}": value for key, value in KEYS[method].items()}
    return config | keys | {"method": method, "data.source": write(folder / "data.jsonl", records)}, records


def document(prompt, answer):
    return oracle.as_documents([[turn | {"weight": 0} for turn in prompt] + answer])[0]


def logprob(model, prompt, answer):
    """Return the sum of an answer's log-probabilities, and their count."""
    ids, weights, _ = document(prompt, answer)
    losses = F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1].double(), ids[1:], reduction="none")
    return -losses @ weights[1:].double(), weights.sum()


def pair_loss(method, keys, model, reference, pair):
    """Return one pair's loss, and the difference of its rewards."""
    (c, n_c), (j, n_j) = (logprob(model, pair["prompt"], pair[side]) for side in ("chosen", "rejected"))
    r_c, r_j = (
        own - logprob(reference, pair["prompt"], pair[side])[0].detach()
        for own, side in ((c, "chosen"), (j, "rejected"))
    )
    a_c, a_j, beta, e = c / n_c, j / n_j, keys["beta"], keys.get("label_smoothing", 0)
    o_c, o_j = (a - torch.log(1 - a.exp()) for a in (a_c, a_j))
    z = beta * (r_c - r_j)
    loss = {
        "dpo": -(1 - e) * z.sigmoid().log() - e * (-z).sigmoid().log(),
        "ipo": (r_c / n_c - r_j / n_j - 1 / (2 * beta)) ** 2,
        "simpo": -(beta * (a_c - a_j) - keys.get("margin", 0.5)).sigmoid().log(),
        "orpo": -a_c - beta * (o_c - o_j).sigmoid().log(),
    }[method]
    return loss - keys.get("sft_weight", 0) * a_c, z if method in ("dpo", "ipo") else beta * (a_c - a_j)


def kto_loss(keys, model, reference, records):
    """Return a step's loss, its baseline and its accuracy."""

    def ratio(prompt, answer):
        return logprob(model, prompt, answer)[0] - logprob(reference, prompt, answer)[0].detach()

    mismatched = [ratio(one["prompt"], records[at - 1]["completion"]) for at, one in enumerate(records)]
    k = max(sum(mismatched).item() / len(records), 0) if len(records) > 1 else 0
    gains = [(ratio(one["prompt"], one["completion"]) - k) * (1 if one["label"] else -1) for one in records]
    losses = [
        keys["good_weight" if one["label"] else "bad_weight"] * (1 - (keys["beta"] * gain).sigmoid())
        for one, gain in zip(records, gains, strict=True)
    ]
    return sum(losses) / len(records), k, sum(gain.item() > 0 for gain in gains) / len(records)


def preference_loss(method, reference):
    def loss(model, records):
        if method == "kto":
            return kto_loss(KEYS[method], model, reference, records)[0]
        return sum(pair_loss(method, KEYS[method], model, reference, pair)[0] for pair in records) / len(
            records
        )

    return loss


def distillation_loss(teacher, beta=0.0, temperature=1.0, sft_weight=0.0):
    def loss(model, documents):
        total = 0
        for ids, weights, _ in documents:
            logits = model(input_ids=ids[None]).logits[0, :-1].double()
            taught = teacher(input_ids=ids[None, :-1]).logits[0].double().detach()
            common = min(logits.shape[1], taught.shape[1])
            s, t = ((rows[:, :common] / temperature).softmax(-1) for rows in (logits, taught))
            m = beta * t + (1 - beta) * s
            forward, reverse, t_m, s_m = (
                (p * (p / q).log()).sum(-1) for p, q in ((t, s), (s, t), (t, m), (s, m))
            )
            divergence = {0: forward, 1: reverse}.get(beta, beta * t_m + (1 - beta) * s_m)
            cross_entropy = F.cross_entropy(logits, ids[1:], reduction="none")
            total = total + (temperature**2 * divergence + sft_weight * cross_entropy) @ weights[1:].double()
        return total / sum(one.weights.sum() for one in documents)

    return loss


def adapted(config, run):
    base = oracle.load(config["model.name_or_path"])
    return PeftModel.from_pretrained(base, run / "adapter", is_trainable=True)


def assert_follows(config, items, loss_with, model=None):
    """Compare a run with the plain loop. `loss_with` gets a copy of the model as it begins."""
    run, lora = config["output_dir"], config.get("lora.rank")
    if lora and not model:  # peft starts from the adapter of a run that learns nothing.
        alone = {key: value for key, value in config.items() if not key.startswith(("accelerator.", "fsdp_"))}
        train(alone | {"output_dir": run.with_name("start"), "optimizer.lr": 0, "training.train_iters": 1})
        model = adapted(config, run.with_name("start"))
    model = model or oracle.load(config["model.name_or_path"])
    start, steps = oracle.weights_of(model), [items[at : at + 5] for at in range(0, len(items), 5)]
    steps *= config.get("training.epochs") or 1
    rates = {"lr": config["optimizer.lr"], "eps": config["optimizer.eps"]}
    expected = oracle.train_plainly(model, steps, loss=loss_with(copy.deepcopy(model)), **rates)
    found = oracle.read_run(run)
    if lora:
        found = replace(found, weights=oracle.weights_of(adapted(config, run)))
    oracle.assert_same_training(found, expected, start)
