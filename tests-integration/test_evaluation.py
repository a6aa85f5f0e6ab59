"""`eval`, scores in training and early stopping, against plain transformers' answers."""

import json
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

import hp_sampling
from hp_testkit import oracle
from hp_trainer import InputError
from runs import arguments, command, lines_of, snapshot, train

SHORT = {"generation.max_new_tokens": 6}
FUNCTIONS = """
def length(completions, level, **_): return [len(c[0]["content"]) + n for c, n in zip(completions, level)]
def fails(references, **_): return [1 / (r != "b" * 3) for r in references]
"""


@pytest.fixture
def held_out(tmp_path, config, models):
    # This model's answers differ from prompt to prompt.
    config |= {"model.name_or_path": models("qwen2"), "optimizer.lr": 0.003}
    rows = [
        {
            "messages": [{"role": "user", "content": "a" * n}, {"role": "assistant", "content": "b" * n}],
            "level": n,
        }
        for n in range(1, 5)
    ]
    (tmp_path / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return {"data.eval_source": tmp_path / "held_out.jsonl", "data.ignore_columns": ["level"]} | SHORT


def plain_answers(folder, system=()):
    model, tokenizer, answers = oracle.load(folder), AutoTokenizer.from_pretrained(folder), []
    for n in range(1, 5):
        turns = [*system, {"role": "user", "content": "a" * n}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        new = model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :]
        answers.append(tokenizer.decode(new).removesuffix("<|im_end|>"))
    return answers


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_and_eval_score_the_models_own_answers(config, held_out, tmp_path, evaluate, ranks):
    run, metrics = config["output_dir"], ["chrf", f"{tmp_path}/mine.py:length"]
    train(config | held_out | {"eval.metrics": metrics}, ranks)
    before, after = plain_answers(config["model.name_or_path"]), plain_answers(run / "model")
    lengths = [fmean(len(answer) + n for n, answer in enumerate(some, 1)) for some in (before, after)]
    assert before != after and len(set(after)) > 1
    assert [line["eval/length"] for line in oracle.read_metrics(run) if "eval/loss" in line] == lengths
    assert [line["answer"] for line in lines_of(run / "eval/step_000003.jsonl")] == after
    assert "Scores at step 3" in (run / "report.html").read_text()

    # The saved config's own function runs only when the command line names it.
    assert list(evaluate(run)[0]["scores"]) == ["chrf"]
    found, lines = evaluate(run, f"eval.metrics={json.dumps(metrics)}")
    assert [(one["prompt"], one["reference"], one["answer"]) for one in lines] == [
        ("a" * n, "b" * n, answer) for n, answer in enumerate(after, 1)
    ]
    assert [one["answer"] for one in lines_of(found["answers"].replace(".jsonl", ".base.jsonl"))] == before
    length = found["scores"]["length"]
    assert (found["records"], [length["base"], length["value"]]) == (4, lengths)
    assert length["low"] < length["value"] < length["high"] and length["base_low"] < length["base_high"]


@pytest.mark.parametrize(
    "keys",
    [{"lora.rank": 4, "model.quantization": "nf4", "model.new_tokens": ["aa"]}, {"model.from_scratch": True}],
)
def test_the_base_is_the_model_that_the_run_began_with(config, held_out, evaluate, keys):
    run = config["output_dir"]
    train(config | held_out | keys | {"eval.metrics": ["chrf"], "optimizer.lr": 0.2})
    found, lines = evaluate(run)
    base, first = (
        lines_of(f)
        for f in (found["answers"].replace(".jsonl", ".base.jsonl"), run / "eval/step_000000.jsonl")
    )
    assert base == first != lines and [line["answer"] for line in lines] == plain_answers(run / "model")


def test_a_fraction_is_scored_while_the_data_is_the_same(config, chats, evaluate, capsys):
    run = config["output_dir"]
    train(config | SHORT | {"data.eval_fraction": 0.3, "training.train_iters": 1})
    held = [chats[entry["record"]][-1]["content"] for entry in lines_of(run / "held_out.jsonl")]
    found, lines = evaluate(run, "--no-base")
    assert [line["reference"] for line in lines] == held and next(iter(found["scores"])) == "accuracy"
    assert "base" not in found["scores"]["exact_match"]
    assert evaluate(run, "--no-base", "eval.max_records=2")[0]["records"] == 2
    oracle.write_chats(config["data.source"], oracle.make_chats(11, seed=5))
    assert command("eval", run) == 2 and "may have been trained on" in capsys.readouterr().err


def test_a_model_is_scored_on_a_file_and_left_as_it_is(models, held_out, evaluate, capsys):
    before, words = snapshot(models()), [models(), "--data", held_out["data.eval_source"], *arguments(SHORT)]
    greedy = [line["answer"] for line in evaluate(*words)[1]]
    assert greedy == plain_answers(models()) and snapshot(models()) == before
    for keys, same in [("temperature=1", False), ("temperature=1 top_p=1e-9", True), ("cache_gb=1e-9", True)]:
        answers = [line["answer"] for line in evaluate(*words, *(f"generation.{k}" for k in keys.split()))[1]]
        assert (answers == greedy) == same
    assert command("eval", *words) == 0
    out, err = capsys.readouterr()
    assert "short labels" in err and "cut off" in err and "The worst answers" in out
    assert command("eval", models()) == 2 and "--data" in capsys.readouterr().err


def test_the_generation_keys_bound_the_batch(models, held_out, evaluate, monkeypatch):
    seen, real = [], hp_sampling.Sampler.sample

    def sample(self, *given, **options):
        seen.append((self.max_batch_size, self.cache_bytes))
        return real(self, *given, **options)

    monkeypatch.setattr(hp_sampling.Sampler, "sample", sample)
    keys = SHORT | {"generation.batch_size": 3, "generation.cache_gb": 0.5}
    evaluate(models(), "--data", held_out["data.eval_source"], *arguments(keys))
    assert seen == [(3, 1 << 29)]


def test_a_failing_function_is_named_and_the_answers_are_kept(config, held_out, tmp_path, capsys):
    keys = {"eval.metrics": [f"{tmp_path}/mine.py:fails"]}
    words = [config["model.name_or_path"], "--data", held_out["data.eval_source"], *arguments(keys | SHORT)]
    for given in (["eval", *words], ["train", *arguments(config | held_out | keys)]):
        assert command(*given) == 2
        said = capsys.readouterr().err
        assert "fails raised ZeroDivisionError" in said and "held_out.jsonl, line 3" in said
        assert len(lines_of(said.partition("kept in ")[2].strip().removesuffix("."))) == 4


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"eval.metrics": ["exact"]}, "Did you mean exact_match"),
        ({"eval.metrics": [lambda completions, colour, **_: []]}, "colour"),
        ({"eval.metrics": ["chrf"], "data.eval_source": None}, "needs evaluation data"),
        ({"checkpoint.best_metric": "eval/chrf"}, "not among an evaluation's metrics"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_run_begins(config, held_out, keys, said):
    with pytest.raises(InputError, match=said):
        train(config | held_out | keys)
    assert not config["output_dir"].exists()


def test_a_users_file_in_eval_is_never_replaced(config, held_out, evaluate):
    (mine := config["output_dir"] / "eval/scores.json").parent.mkdir(parents=True)
    for file in (mine, mine.with_name("answers_1.jsonl")):
        file.write_text("[1]")
    with pytest.raises(InputError, match="eval/scores.json"):
        train(config | held_out | {"eval.metrics": ["chrf"]})
    train(config | held_out)
    assert evaluate(config["output_dir"])[0]["answers"].endswith("answers_2.jsonl")
    assert mine.read_text() == mine.with_name("answers_1.jsonl").read_text() == "[1]"


@pytest.mark.parametrize(("greater_is_better", "best"), [(True, 2), (False, 3)])
def test_the_best_score_is_exported_and_patience_ends_the_run(config, held_out, greater_is_better, best):
    scores = iter([9, 2, 5, 1, 5, 3, 4, 4])

    def planned(completions, **_):
        return [next(scores)] * len(completions)

    planned.greater_is_better = greater_is_better
    run, patience = config["output_dir"], {"training.early_stopping_patience": 3}
    config |= held_out | {"training.train_iters": 9, "training.eval_steps": 1}
    keys = patience | {
        "eval.metrics": [planned],
        "checkpoint.best_metric": "eval/planned",
        "checkpoint.export": "best",
    }
    train(config | keys | {"training.stop_at_step": 4})  # The count goes on through a resume.
    result = train(config | keys)
    assert (result.status, result.step, result.model_dir) == ("stopped", best + 3, run / "model")
    assert train(config | keys).status == "already stopped"
    assert json.loads((run / "eval/scores.json").read_text())["step"] == best
    train(config | {"output_dir": run.with_name("short"), "training.train_iters": best})
    torch.testing.assert_close(oracle.read_run(run).weights, oracle.read_run(run.with_name("short")).weights)


def test_patience_with_the_loss_exports_the_last_step(config, held_out, capsys):
    config |= held_out | {
        "optimizer.lr": 0,
        "training.train_iters": 9,
        "training.eval_steps": 2,
        "training.eval_epochs": 0,
    }
    result = train(config | {"training.early_stopping_patience": 2})
    assert (result.step, (result.model_dir / "config.json").exists()) == (6, True)
    assert "stopped early, at step 6 of 9" in capsys.readouterr().out
    assert train(config).status == "finished"


def test_a_common_system_prompt_is_exported_and_used(config, chats, held_out, evaluate, tmp_path, capsys):
    system = [{"role": "system", "content": 'Say "b".\nNothing else.'}]
    oracle.write_chats(config["data.source"], [system + chat for chat in chats])
    train(config | held_out)
    run, expected = config["output_dir"], plain_answers(config["output_dir"] / "model", system)
    assert (
        expected
        == plain_answers(run / "model")
        != plain_answers(run / "model", [system[0] | {"content": "b"}])
        and system[0]["content"] not in (run / "model/README.md").read_text()
    )
    assert [line["answer"] for line in evaluate(run, "--no-base")[1]] == expected
    assert command("export", run, "--to", tmp_path / "again") == 0
    (tmp_path / "q.jsonl").write_text('{"messages": [{"role": "user", "content": "a"}]}')
    words = ["--data", tmp_path / "q.jsonl", "--to", tmp_path / "a.jsonl", *arguments(SHORT)]
    assert command("chat", tmp_path / "again", *words) == 0
    assert lines_of(tmp_path / "a.jsonl")[0]["answer"] == expected[0]

    train(config | held_out | {"output_dir": tmp_path / "carded", "training.stop_at_step": 1})
    (card := tmp_path / "carded/model/README.md").parent.mkdir(exist_ok=True)
    card.write_text("mine")
    train(config | held_out | {"output_dir": tmp_path / "carded"})
    assert [line["answer"] for line in evaluate(tmp_path / "carded", "--no-base")[1]] == expected
    assert card.read_text() == "mine"

    oracle.write_chats(config["data.source"], [*chats[:4], *(system + chat for chat in chats[4:])])
    train(config | {"output_dir": tmp_path / "mixed", "training.train_iters": 1})
    assert "Nothing else." not in (tmp_path / "mixed/model/chat_template.jinja").read_text()
