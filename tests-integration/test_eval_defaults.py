"""What `eval`, `chat` and rewards do when no key says otherwise. The templates are model-written."""

import json
import shlex
from types import SimpleNamespace

import pytest
import yaml
from peft import LoraConfig, get_peft_model

import hp_post_train
import hp_sampling
from hp_testkit import oracle
from hp_testkit.tiny import tiny_tokenizer
from runs import command, lines_of, train, write_lines

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}:BODY<|im_end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant:HEAD{% endif %}"
LANES = TURNS.replace("BODY", "{{ '<|lane|>reply<|say|>' if m.role == 'assistant' }}{{ m.content }}")
LANES += PROMPT.replace("HEAD", "")
OPENS = TURNS.replace(
    "BODY", "{{ '<muse>' + (m.reasoning_content or '') + '</muse>' if m.role == 'assistant' }}{{ m.content }}"
) + PROMPT.replace("HEAD", "<muse>")
LABELS = [{"question": f"Ticket {n}", "answer": ("refund", "lost card")[n % 2]} for n in range(4)]


@pytest.fixture
def script(monkeypatch):
    """Lets every model write `reply(prompt)`, within the token limit, and notes each call's limit."""
    script, tokenizer = SimpleNamespace(reply=lambda _: "refund", limits=[]), tiny_tokenizer()

    def sample(self, prompts, count, limit, *_, on_completion=lambda *_: None, **__):
        script.limits.append(limit)
        found = []
        for index, prompt in enumerate(prompts):
            ids = tokenizer.encode(script.reply(tokenizer.decode(prompt.token_ids)))
            kept, reason = ids[:limit], "length" if len(ids) > limit else "stop"
            one = hp_sampling.Completion(tokenizer.decode(kept), kept, [], reason, list(prompt.token_ids))
            on_completion(index, one)
            found.append([one] * count)
        return found

    monkeypatch.setattr(hp_sampling.Sampler, "sample", sample)
    return script


def test_the_token_limit_follows_from_the_references(models, script, evaluate, tmp_path):
    labels = write_lines(tmp_path / "labels.jsonl", LABELS)
    script.reply = lambda prompt: "Refund." if "0" in prompt else "Well, " * 50
    found, lines = evaluate(models(), "--data", labels)
    assert script.limits == [2 * len("lost card") + 16] and "0 of 4 answers" in evaluate.said
    assert [line["finish_reason"] for line in lines] == ["stop", *["length"] * 3] and found["cut_off"] == 3
    assert {name: score["value"] for name, score in found["scores"].items()} == pytest.approx(
        {"accuracy": 1 / 4, "macro_f1": 1 / 3, "exact_match": 0}
    )
    essay = "It is a long story. " * 35
    script.reply = lambda _: essay
    found, _ = evaluate(models(), "--data", write_lines(labels, [{"question": "Tell.", "answer": essay}]))
    assert (found["scores"]["chrf"]["value"], found["cut_off"]) == (1, 0)


def test_reasoning_gets_more_room_and_a_thought_that_never_ends_scores_0(models, script, evaluate, tmp_path):
    script.reply = lambda prompt: "refund? " * 20 + ("</muse>refund" if "0" in prompt else "refund")
    labels = write_lines(tmp_path / "labels.jsonl", LABELS[::2])
    _, lines = evaluate(models(), "--data", labels, f"model.chat_template={OPENS}")
    assert [(line["answer"], line["scores"]["accuracy"]) for line in lines] == [("refund", 1), ("", 0)]
    assert script.limits[1] == script.limits[0] + 1024 and lines[0]["reasoning"].startswith("refund? ")


def test_blank_answers_score_0_on_every_kind_of_record(models, script, evaluate, tmp_path):
    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}],
    }
    texts = [f"This is the sentence with the number {n}, which goes on for a while." for n in range(9)]
    answers = [call, *({"role": "assistant", "content": text} for text in (*texts, '{"a": 1}', "#### 3"))]
    rows = [{"messages": [{"role": "user", "content": str(n)}, turn]} for n, turn in enumerate(answers)]
    script.reply = lambda _: ""
    found, _ = evaluate(
        models(), "--data", write_lines(tmp_path / "d.jsonl", rows), "data.tool_format=hermes"
    )
    assert next(iter(found["scores"])) == "chrf" and {s["value"] for s in found["scores"].values()} == {0}
    assert {"tool_call_match", "json_match", "number_match"} <= found["scores"].keys()


def test_a_trained_model_is_scored_without_its_templates_markup_and_first(config, evaluate, tmp_path, capsys):
    facts = write_lines(tmp_path / "facts.jsonl", [{"question": "Sky?", "answer": "blue"}, LABELS[0]])
    keys = {"data.source": facts, "model.chat_template": LANES, "training.epochs": 90, "optimizer.lr": 0.01}
    run = train(config | keys | {"optimizer.eps": 1e-8, "data.max_records": 1}).output_dir
    found, lines = evaluate(run, "--data", facts)
    assert (found["trained_on"], found["held_out"], [line["reference"] for line in lines]) == (
        1,
        True,
        ["refund"],
    )
    found, (line,) = evaluate(run, "--data", facts, "data.max_records=1")
    assert (line["answer"], line["raw_answer"]) == ("blue", "<|lane|>reply<|say|>blue")
    assert (found["held_out"], found["fixed"], found["broken"]) == (False, 1, 0)
    assert json.loads((run / "eval/scores.json").read_text())["commonest_share"]["accuracy"] == 1
    assert evaluate.said.index("accuracy      1.000") < evaluate.said.index("the base model: 0 of 1")
    assert command("chat", run, "--prompt", "Sky?") == 0 and capsys.readouterr().out == "blue\n"


def test_chat_keeps_the_runs_limit_marks_each_cut_and_answers_every_question(config, tmp_path, capsys):
    keys = {
        "training.train_iters": 1,
        "optimizer.lr": 0,
        "data.max_records": 1,
        "generation.max_new_tokens": 3,
    }
    run = train(config | keys).output_dir
    assert command("chat", run, "--prompt", "Hi") == 0 and "cut off after 3 tokens" in capsys.readouterr().err
    (tmp_path / "q.csv").write_text("question\nWho?\nWhy?\n")
    assert command("chat", run, "--data", tmp_path / "q.csv", "--to", tmp_path / "a.jsonl") == 0
    assert [line["finish_reason"] for line in lines_of(tmp_path / "a.jsonl")] == ["length"] * 2
    assert "2 of 2 answers were cut off at 3 tokens" in capsys.readouterr().err


def test_a_prompt_beyond_the_context_and_a_key_for_training_are_refused(models, tmp_path, capsys):
    file = write_lines(tmp_path / "d.jsonl", [LABELS[0], {"question": "a" * 50_000, "answer": "b"}])
    assert command("eval", models(), "--data", file) == 2
    assert "line 2: it has 50," in capsys.readouterr().err
    assert command("chat", models(), "--prompt", "Hi", "model.new_tokens=[x]") == 2
    assert "model.new_tokens is for training" in capsys.readouterr().err


def test_a_saved_functions_name_is_one_word_of_the_hint(config, script, evaluate, tmp_path):
    run, name = train(config | {"training.train_iters": 1}).output_dir, "m:f'; echo $HOME; '"
    saved = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(saved.replace("  metrics: []", f'  metrics: [chrf, "{name}"]'))
    evaluate(run, "--no-base", "--data", write_lines(tmp_path / "d.jsonl", LABELS))
    (word,) = shlex.split(evaluate.said.partition("to run it, add ")[2].partition("\n")[0])
    assert yaml.safe_load(word.removeprefix("eval.metrics=")) == ["chrf", name]


def test_a_reward_gets_one_form_in_training_and_in_evaluation_and_no_open_thought(config, tmp_path):
    seen = []

    def spy(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    (tmp_path / "held.csv").write_text("question,answer\nOne?,1\n")
    keys = {
        "grpo.rewards": [spy],
        "grpo.group_size": 2,
        "generation.max_new_tokens": 4,
        "training.train_iters": 1,
    }
    keys |= {"data.eval_source": tmp_path / "held.csv", "model.chat_template": OPENS}
    train(config | keys, app=hp_post_train.APP)
    # The first two are the trial before training.
    assert len(seen) == 2 + 10 + 2 and [turn["content"] for (turn,) in seen[2:]] == [""] * 12


def test_an_adapter_that_hp_cannot_train_can_still_answer(models, tmp_path):
    adapted = get_peft_model(oracle.load(models()), LoraConfig(use_dora=True, target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "dora")
    assert command("chat", tmp_path / "dora", "--prompt", "Hi", "--max-new-tokens", "2") == 0
