import pytest

from hp_trainer import InputError
from hp_trainer.config.reading import parse_override, read_text, to_yaml, validate

LEAST = "model: {name_or_path: m}\ndata: {source: d}\n"


def config(text="", *overrides):
    return validate(read_text(LEAST + text, "c.yaml"), map(parse_override, overrides))


def test_overrides_win_and_are_yaml():
    found = config("optimizer: {lr: 1e-4, eps: 1e-6}", "optimizer.lr=3e-4", "optimizer.betas=[0.5, 0.6]")
    assert (found.optimizer.lr, found.optimizer.eps, found.optimizer.betas) == (3e-4, 1e-6, (0.5, 0.6))


@pytest.mark.parametrize("text", ["007", "off", "1e3", "Be brief: very", "{a} #1", "2026-01-01"])
def test_text_stays_text_on_the_command_line_and_in_the_saved_config(text):
    found = config("", f"data.system={text}")
    assert found.data.system == text
    assert validate(read_text(to_yaml(found), "saved")) == found


def test_an_override_replaces_its_alternatives():
    training = config("training: {epochs: 3}", "training.train_iters=5").training
    assert (training.epochs, training.train_iters) == (None, 5)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("training: {learning_rate: 1}", "unknown key training.learning_rate.\nThe nearest is optimizer.lr."),
        ("optimizer: {groups: [{match: a, lrr: 1}]}", "The nearest is optimizer.groups.lr."),
        ("training: {gradient_accumulation_steps: 4}", "The nearest is training.global_batch_size."),
        ("lora_alpha: 8", "The nearest is lora.alpha."),
        ("optimizer.lr: 1", "Indent it under its section"),
        ("optimizer: {lr: -1}", "optimizer.lr=-1 is impossible"),
        ("optimizer: {lr: .nan}", "optimizer.lr="),
        ("optimizer: {groups: [{match: '('}]}", "regular expression"),
        ("training: {epochs: true}", "training.epochs=True is impossible"),
        ("training: {epochs: 1, train_iters: 2}", "are set together"),
        ("training: {precision: fp4}", "'bf16'"),
        ("version: 2\nnovelty: 1", "needs a newer hp"),
        ("data: {source: e}", "c.yaml, line 3: not a valid config (data stands twice)"),
    ],
)
def test_a_fault_is_named(text, said):
    with pytest.raises(InputError) as error:
        config(text)
    assert said in str(error.value)


def test_all_errors_come_at_once_with_their_lines(tmp_path):
    lines = [
        "model: {name_or_path: m}",
        "data:",
        "  source:",
        "    - {source: a}",
        "    - {source: b, weight: -1}",
        "  split: train",
        "trainig:",
        "  epochs: 2",
        "  seed: 1",
        "optimizer: {lr: fast, name: sgd}",
    ]
    (file := tmp_path / "c.yaml").write_text("\n".join(lines))
    with pytest.raises(InputError, match="has 6 errors") as error:
        validate(read_text(file.read_text(), "c"), [("optimizer.name", "lion")], file=file)
    for said in (
        "line 5: data.source.weight=-1 is impossible",
        "line 6: unknown key data.split.\n   Put it in the address",
        "line 8: unknown key trainig.epochs.\n   The nearest is training.epochs.",
        "line 9: unknown key trainig.seed.\n   The nearest is training.seed.",
        "line 10: optimizer.lr='fast'",
        ". optimizer.name='lion'",
    ):
        assert said in str(error.value)


def test_all_keys_that_disagree_are_named():
    with pytest.raises(InputError, match="(?s)has 2 errors.*are set together.*needs evaluation data"):
        config("training: {epochs: 1, train_iters: 2, eval_steps: 1}", "data.eval_fraction=0")


def test_a_hub_address_keeps_its_split_in_the_saved_config():
    found = config("", "data.source=hf://datasets/me/set?subset=en&split=train[:5%]")
    assert validate(read_text(to_yaml(found), "saved")) == found
