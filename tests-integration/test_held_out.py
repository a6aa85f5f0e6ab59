"""What a run holds out, and which records `eval` then scores, for new runs and for earlier releases'."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hp_post_train
import hp_vlm_sft
from hp_testkit import oracle, vision
from hp_testkit.tiny import CHATML, save_tiny
from hp_trainer import InputError
from runs import arguments, command, lines_of, train, write_lines

QUICK = {"training.train_iters": 1, "data.eval_fraction": 0.25}


def facts(numbers):
    return [{"prompt": f"Fact {number}?", "completion": f"It is {number}."} for number in numbers]


@pytest.fixture
def evaluate(evaluate):
    def scored(*words, **app):
        found, lines = evaluate("--no-base", *words, "generation.max_new_tokens=1", **app)
        return sorted(line["prompt"] for line in lines), found["trained_on"], found["held_out"]

    return scored


def test_eval_needs_no_base_date_or_seed_and_knows_the_trained_prompts(config, evaluate, tmp_path, capsys):
    base, run, rows = save_tiny(tmp_path / "base", "llama"), config["output_dir"], facts(range(8)) * 2
    (base / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    data = write_lines(tmp_path / "facts.jsonl", rows)
    train(config | QUICK | {"model.name_or_path": base, "data.source": data, "data.system": "Be exact."})
    held = sorted({rows[line["record"]]["prompt"] for line in lines_of(run / "held_out.jsonl")})
    shutil.rmtree(base)
    write_lines(data, rows + facts([50]))
    assert len(held) == 2 and evaluate(run, "training.seed=1") == (held, 0, True)

    write_lines(data, rows[1:] + rows[:1])
    assert command("eval", run) == 2 and "may have been trained on" in capsys.readouterr().err
    data.unlink()
    respelled = [
        {"question": f" FACT  {n}?", "answer": "Other."} for n in range(8) if f"Fact {n}?" not in held
    ]
    mixed, known = (
        write_lines(tmp_path / "b.jsonl", respelled + facts([60, 61, 60])),
        write_lines(tmp_path / "c.jsonl", respelled),
    )
    assert evaluate(run, "--data", mixed, "eval.max_records=2") == (["Fact 60?", "Fact 61?"], 6, True)
    assert evaluate(run / "model", "--data", known)[1:] == (6, False)
    assert evaluate(shutil.copytree(run / "model", tmp_path / "copy"), "--data", known)[1:] == (0, None)


def test_a_run_on_an_adapter_holds_out_only_what_neither_run_trains_on(config, evaluate, tmp_path):
    first, second = config["output_dir"], tmp_path / "second"
    data = write_lines(tmp_path / "facts.jsonl", facts(range(9)))
    train(config | {"training.train_iters": 1, "data.source": data, "lora.rank": 2})
    rows = [row | {"chosen": "Yes", "rejected": no} for row in facts(range(3, 12)) for no in ("No", "Nay")]
    pairs = write_lines(
        tmp_path / "pairs.jsonl", [{k: v for k, v in row.items() if k != "completion"} for row in rows]
    )
    keys = {"model.name_or_path": first / "adapter", "data.source": pairs, "output_dir": second}
    train(config | QUICK | keys, app=hp_post_train.APP)
    prompts, _, held_out = evaluate(second, app=hp_post_train.APP)
    assert len(prompts) == 2 and set(prompts) < {"Fact 9?", "Fact 10?", "Fact 11?"} and held_out
    shutil.rmtree(first)
    assert evaluate(second / "model", "--data", data)[1:] == (9, False)


def test_changed_data_does_not_move_trained_records_into_the_held_out_ones(config, tmp_path):
    run, data = config["output_dir"], write_lines(tmp_path / "facts.jsonl", facts(range(8)))
    config |= QUICK | {"data.source": data, "checkpoint.export": False}
    train(config)
    trained = set(range(8)) - {line["record"] for line in lines_of(run / "held_out.jsonl")}
    write_lines(data, facts(range(8)) + facts(range(20, 22)) * 12)
    train(config | {"training.train_iters": 2, "checkpoint.allow_changed_data": True})
    assert not trained & {line["record"] for line in lines_of(run / "held_out.jsonl")}


def test_a_prompt_includes_its_images_by_their_content(config, evaluate, tmp_path):
    for name, seed in [*((f"{n}.png", n) for n in range(5)), ("copy.png", 0)]:
        vision.picture(16, 16, seed).save(tmp_path / name)
    rows = [{"prompt": "What is it?", "completion": "Noise.", "image": f"{n}.png"} for n in range(5)]
    keys = {
        "model.name_or_path": vision.save_tiny_vlm(tmp_path / "vlm", "llava"),
        "data.source": write_lines(tmp_path / "a.jsonl", rows[:4]),
        "data.eval_source": write_lines(tmp_path / "b.jsonl", [rows[0] | {"image": "copy.png"}, rows[4]]),
        "training.train_iters": 1,
    }
    train(config | keys, app=hp_vlm_sft.APP)
    prompts, trained_on, held_out = evaluate(config["output_dir"], app=hp_vlm_sft.APP)
    assert (len(prompts), trained_on, held_out) == (1, 1, True)


def test_the_default_limit_is_the_context_and_loses_no_conversation(models, tmp_path, capsys):
    def report(long, **keys):
        data = write_lines(tmp_path / "long.jsonl", [*facts(range(40)), long])
        model = models(max_position_embeddings=10_000)
        status = command("data", "--model", model, "--data", data, "--json", *arguments(keys))
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else err

    for long in ({"prompt": "a" * 9000, "completion": "b"}, {"text": "a" * 9000}):
        found = report(long)
        assert (found["dropped"], found["cut"]) == (0, 0) and found["longest"] > 9000
    assert report({"text": "a" * 20_000})["longest"] == 8192
    over = {"prompt": "a" * 10_000, "completion": "b"}
    assert "line 41: the record has" in report(over) and "context of 10000" in report(over)
    assert "line 41" in report(over, **{"data.on_error": "skip"})["skipped"][0]
    assert report(over, **{"data.too_long": "drop"})["dropped"] == 1


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    """Release 9b79443 made both runs. `finished` lacks its checkpoint's tensors."""
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "reader_2", tmp_path / "copy"))
    shutil.copytree(here / "format_1" / "base", "base")


@pytest.mark.usefixtures("old_runs")
def test_an_earlier_releases_run_resumes_twice_on_its_own_split_and_tokens(evaluate):
    for stop in (2, "null"):
        assert command("train", "stopped/config.yaml", f"training.stop_at_step={stop}") == 0
    runs = [Path("stopped"), Path("finished")]
    torch.testing.assert_close(*(load_file(run / "model/model.safetensors") for run in runs))
    listed = [[line["record"] for line in lines_of(run / "held_out.jsonl")] for run in runs]
    losses = [oracle.read_metrics(run)[-1]["eval/loss"] for run in runs]
    assert listed[0] == listed[1] and losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert evaluate("stopped") == (["Aisle 0?", "Aisle 3?", "Item 0?", "Item 3?", "Item 4?"], 1, True)
    with pytest.raises(InputError, match="chats.jsonl, line 15"):
        train({"model.name_or_path": "base", "data.source": "chats.jsonl", "output_dir": "new"})


@pytest.mark.usefixtures("old_runs")
def test_eval_leaves_out_what_an_earlier_releases_run_leaked(evaluate, capsys):
    shutil.rmtree("base")
    assert evaluate("finished") == (["Aisle 0?", "Aisle 3?", "Item 0?", "Item 3?", "Item 4?"], 1, True)
    other = write_lines(
        Path("other.jsonl"), [{"prompt": f"Item {n}?", "completion": "Here."} for n in (0, 1, 9)]
    )
    assert evaluate("finished/model", "--data", other) == (["Item 0?", "Item 9?"], 1, True)
    rows = lines_of("chats.jsonl")
    write_lines(Path("chats.jsonl"), [rows[1], rows[0], *rows[2:]])
    assert command("eval", "finished") == 2 and "may have been trained on" in capsys.readouterr().err
    assert evaluate("finished", "--data", other)[1:] == (0, None)


def test_an_export_outside_its_run_knows_the_trained_prompts(config, evaluate, tmp_path):
    train(
        config
        | {"training.train_iters": 1, "data.source": write_lines(tmp_path / "a.jsonl", facts(range(4)))}
    )
    assert command("export", config["output_dir"], "--to", tmp_path / "out") == 0
    moved, data = (
        (tmp_path / "out").rename(tmp_path / "moved"),
        write_lines(tmp_path / "b.jsonl", facts(range(2, 5))),
    )
    assert evaluate(moved, "--data", data) == (["Fact 4?"], 2, True)


def test_a_held_out_blank_answer_that_is_labelled_bad_is_no_change_of_the_data(config, evaluate, tmp_path):
    rows = [
        row | more
        for row in facts(range(8))
        for more in ({"label": True}, {"label": False, "completion": ""})
    ]
    train(config | QUICK | {"data.source": write_lines(tmp_path / "a.jsonl", rows)}, app=hp_post_train.APP)
    assert len(evaluate(config["output_dir"], app=hp_post_train.APP)[0]) == 2
