"""A config may be somebody else's: it cannot take all memory, and only `train` runs the code it names."""

import json
import shutil

import pytest
import yaml

import hp_post_train
from runs import arguments, command, nested

NESTING = {"list": "[{}]", "merge": "{{<<: [{}]}}"}


def aliases(kind):
    lines = (f"n{i}: &n{i} " + NESTING[kind].format(", ".join([f"*n{i - 1}"] * 7)) for i in range(1, 20))
    return "\n".join(["base_model: m", "n0: &n0 {a: b}", *lines])


@pytest.mark.parametrize("words", [["data"], ["init", "--from"]], ids=" ".join)
@pytest.mark.parametrize(
    ("text", "said"),
    [
        *((aliases(kind), "aliases repeat more than the limit") for kind in NESTING),
        ("a: &a [b, *a]", "stands inside what it repeats"),
        ("a: " + "[" * 9000, "limit of 100 levels"),
        ("a:\n\tb: c", "line 2 has a tab"),
        ("a: " + "b" * (5 << 20), "limit of 4 MB"),
    ],
    ids=range(6),
)
def test_yaml_past_a_limit_is_refused(words, text, said, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(text)
    assert command(*words, tmp_path / "c.yaml") == 2 and said in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "plan"])
@pytest.mark.parametrize("key", ["grpo.group_size", "generation.max_new_tokens", "lora.rank"])
@pytest.mark.parametrize("value", [300_000, 10**30])
def test_a_number_past_its_limit_is_refused(name, key, value, config, capsys):
    words = arguments(config | {"grpo.rewards": ["chrf"], key: value})
    assert command(name, *words, app=hp_post_train.APP) == 2
    assert f"{key}={value}" in capsys.readouterr().err and not config["output_dir"].exists()


@pytest.mark.parametrize("name", ["data", "plan", "verify"])
def test_only_the_command_line_lets_other_commands_run_code(name, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, ran = shutil.copytree(config["model.name_or_path"], tmp_path / name), tmp_path / "ran"
    code = (
        f"open({str(ran)!r}, 'w').close()\nfrom transformers import LlamaConfig\nclass f(LlamaConfig): pass\n"
    )
    for file in (model / "own.py", tmp_path / "own.py"):
        file.write_text(code)
    settings = json.loads((model / "config.json").read_text()) | {"auto_map": {"AutoConfig": "own.f"}}
    (model / "config.json").write_text(json.dumps(settings))
    config |= {"model.name_or_path": model, "model.trust_remote_code": True, "data.eval_fraction": 0.2}
    config |= {"training.callbacks": ["own:f"], "eval.metrics": ["own.py:f"], "grpo.rewards": ["own.py:f"]}
    config |= {"generation.max_new_tokens": 2, "grpo.group_size": 2}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(nested(config), default=str))))
    assert command(name, "c.yaml", app=hp_post_train.APP) == 0 and not ran.exists()
    command(name, "c.yaml", "model.trust_remote_code=true", app=hp_post_train.APP)
    assert ran.exists()
