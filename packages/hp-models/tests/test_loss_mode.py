import pytest
import torch
import torch.nn.functional as F

from hp_models import ExecutionPath, LossNormalizer, ModelWithLoss, Objective
from hp_testkit.tiny import tiny_model

IDS = torch.tensor([5, 60, 7, 80, 9, 100, 11, 120])
WEIGHTS = torch.tensor([1.0, -2.0, 0.0, 0.5, -0.5, 0.0, 1.0])  # They add up to zero.
EVERY_TERM = {"label_smoothing": 0.1, "z_loss": 0.1}


def wrapped(family, chunked_head=True, dtype=torch.float32, **objective):
    model, path = tiny_model(family).to(dtype), ExecutionPath(chunked_head=chunked_head)
    model.set_attn_implementation(path.attention)
    return ModelWithLoss(model, path, Objective(**objective))


def prepared(model, totals):
    positions, cu_seqlens = torch.arange(len(IDS)), torch.tensor([0, len(IDS)])
    return model.prepare(IDS, positions, cu_seqlens, positions[:-1], IDS[1:], WEIGHTS, totals=totals)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize(
    ("family", "chunked_head", "objective"),
    [
        ("gemma2", True, EVERY_TERM),  # a soft cap
        ("gemma2", False, EVERY_TERM),
        ("granite", True, EVERY_TERM | {"mtp_depth": 2}),  # a logit scale
        ("granitemoe", True, {"moe_balance_weight": 1.0}),
    ],
)
def test_the_plain_loss_is_transformers_weighted_cross_entropy(family, chunked_head, objective, temperature):
    reference = tiny_model(family)
    logits = reference(input_ids=IDS[None]).logits[0, :-1]
    expected = F.cross_entropy(logits / temperature, IDS[1:], reduction="none")
    (expected @ WEIGHTS / 4).backward()

    model = wrapped(family, chunked_head, **objective)
    with model.loss_mode(temperature=temperature, plain=True):
        output = model(prepared(model, LossNormalizer(4, documents=0, mtp_scales=[1.0] * 5)))
    output.total.backward()

    torch.testing.assert_close(output.per_row, expected.detach())
    torch.testing.assert_close(output.total, expected @ WEIGHTS / 4)
    assert not any(output.terms.values())
    gradients = {name: p.grad for name, p in model.model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(gradients, {name: p.grad for name, p in reference.named_parameters()})


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_temperature_in_bf16_and_with_the_other_terms(family):
    logits = tiny_model(family).bfloat16()(input_ids=IDS[None]).logits[0, :-1].float() / 0.5
    expected = F.cross_entropy(logits, IDS[1:], reduction="none", label_smoothing=0.1)
    model = wrapped(family, dtype=torch.bfloat16, label_smoothing=0.1)
    with model.loss_mode(temperature=0.5):
        output = model(prepared(model, LossNormalizer(4)))
    torch.testing.assert_close(output.per_row, expected.detach(), rtol=2e-2, atol=0)


def test_inputs_prepared_outside_the_mode_give_the_plain_loss_inside_it():
    model = wrapped("granitemoe", mtp_depth=1, moe_balance_weight=1.0, **EVERY_TERM)
    inputs = prepared(model, LossNormalizer(4, mtp_scales=[1.0]))
    with model.loss_mode(plain=True):
        output = model(inputs)
    torch.testing.assert_close(output.total, model(prepared(model, None)).total / 4)


def test_modes_nest_and_end_on_an_error():
    model = wrapped("llama")
    with model.loss_mode(temperature=2):
        with pytest.raises(KeyError), model.loss_mode(plain=True):
            {}[model.mode]
        assert (model.mode.temperature, model.mode.plain) == (2, False)
    assert (model.mode.temperature, model.mode.plain) == (1, False)


@pytest.mark.parametrize("temperature", [0, -1, float("nan"), float("inf")])
def test_a_temperature_that_is_not_positive_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature"), wrapped("llama").loss_mode(temperature=temperature):
        pass


def test_a_tied_embedding_goes_by_its_name_among_the_parameters():
    assert wrapped("llama").embedding_name == "model.embed_tokens.weight"
    assert wrapped("gpt2").embedding_name == "transformer.wte.weight"
