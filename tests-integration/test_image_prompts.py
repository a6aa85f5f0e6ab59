import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from hp_sampling import Prompt, Sampler
from hp_sampling.engine.model_runner import ModelRunner
from hp_testkit.vision import FAMILIES, picture, save_tiny_vlm

QUICK = ("qwen2_5_vl", "gemma3")
BATCHED = [family for family in FAMILIES if family != "qwen4"]  # Its attention is its own.


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in BATCHED]
)
def test_prompts_with_images_join_the_batch_and_keep_their_pages_apart(family, tmp_path, monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(save_tiny_vlm(tmp_path, family))
    processor = AutoProcessor.from_pretrained(tmp_path)
    sampler = Sampler(model, processor.tokenizer, stop_token_ids=())
    sampler.keeps_cache = True
    monkeypatch.setattr(sampler, "_generate_alone", None)
    passes, prefill = [], ModelRunner.prefill_with_media
    monkeypatch.setattr(ModelRunner, "prefill_with_media", lambda *given: passes.append(1) or prefill(*given))
    # The tiny model would otherwise write an image's token, which has no image.
    ruled_out = list(processor.tokenizer.added_tokens_decoder)
    model.lm_head.register_forward_hook(lambda *given: given[2].index_fill(-1, torch.tensor(ruled_out), -1e4))

    def inputs_of(seed, more=()):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = dict(processor(text=[text], images=[[picture(24, 30, seed)]], return_tensors="pt"))
        shape = inputs["input_ids"].shape
        for name in [name for name, one in inputs.items() if one.shape == shape]:
            added = more if name == "input_ids" else [int(name == "attention_mask")] * len(more)
            inputs[name] = torch.cat([inputs[name], torch.tensor([added], dtype=inputs[name].dtype)], 1)
        return inputs

    def check(all_inputs):
        prompts = [Prompt(one["input_ids"][0].tolist(), lambda one=one: one) for one in all_inputs]
        passes.clear()
        *found, _ = sampler.sample([*prompts, [40, 41, 42]], 2, 7)
        for inputs, group, prompt in zip(all_inputs, found, prompts, strict=True):
            for one in group:
                seed = next(
                    at for at in range(2) if inputs["pixel_values"].equal(inputs_of(at)["pixel_values"])
                )
                more = [*prompt.token_ids[inputs_of(seed)["input_ids"].shape[1] :], *one.token_ids]
                logits = model(**inputs_of(seed, more), use_cache=False).logits[0, -8:-1]
                expected = logits.log_softmax(-1)[range(7), one.token_ids]
                assert one.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
        return found, len(passes)

    # The two prompts have the same tokens.
    found, towers = check([inputs_of(0), inputs_of(1)])
    assert towers == 2
    _, towers = check([inputs_of(1, [*found[1][0].token_ids, 50, 51]), inputs_of(0)])
    assert towers == 0
