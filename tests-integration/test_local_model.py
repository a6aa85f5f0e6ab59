"""What `chat` and `eval` load, against plain transformers and peft."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hp_sampling import Prompt
from hp_testkit import oracle
from hp_text_sft import APP
from hp_trainer.inference.generator import Generator, open_target
from runs import train

PROMPT = [5, 9, 20, 7]


def assert_answers_as(plain, name, *settings):
    generator = Generator(open_target(str(name), settings, APP.schema, None), APP)
    ((found,),) = generator.sampler.sample([Prompt(PROMPT)], 1, 6, 0)
    logits = plain.eval()(torch.tensor([PROMPT + found.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    best = logits.detach().log_softmax(-1).max(-1)
    assert found.token_ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(found.logprobs), best.values)
    return generator.model


def test_an_adapter_answers_on_the_quantized_base_that_it_was_trained_on(config):
    run = train(config | {"model.quantization": "nf4", "lora.rank": 2}).output_dir
    assert assert_answers_as(oracle.load(run / "model"), run / "adapter")._whole.model.frozen.formats
    with pytest.raises(AssertionError):
        assert_answers_as(oracle.load(run / "model"), run / "adapter", "model.quantization=none")


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_dropout": 0.5},
        {"use_dora": True, "lora_dropout": 0.5},
        {"modules_to_save": ["lm_head"]},
        {"rank_pattern": {"q_proj": 4}},
    ],
    ids=["plain", "dora", "whole head", "rank pattern"],
)
def test_any_adapter_of_pefts_answers_as_in_peft(keys, models, tmp_path):
    plain = get_peft_model(oracle.load(models()), LoraConfig(r=2, target_modules="all-linear", **keys))
    for parameter in plain.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    plain.save_pretrained(tmp_path / "adapter")
    assert_answers_as(plain, tmp_path / "adapter")


def test_an_adapters_own_stop_tokens_end_its_answers(models, tmp_path):
    get_peft_model(oracle.load(models()), LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(
        tmp_path
    )
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    assert 77 in Generator(open_target(str(tmp_path), [], APP.schema, None), APP).sampler.stop_token_ids
