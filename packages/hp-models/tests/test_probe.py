from functools import wraps

import pytest
import torch
from transformers import AutoConfig
from transformers.models.lfm2 import modeling_lfm2

from hp_models import ExecutionPath, ModelError, probe
from hp_models._compat import plain_function
from hp_models.architecture import families, rebinding
from hp_models.features import stateful
from hp_models.forward import attention, prepare
from hp_testkit.tiny import FAMILIES, HYBRIDS, tiny_config


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "bloom"])
def test_common_families_take_the_fast_path(family):
    assert probe(tiny_config(family)) == ExecutionPath()


@pytest.mark.parametrize("family", HYBRIDS)
def test_hybrids_take_the_fast_path(family):
    assert probe(tiny_config(family)) == ExecutionPath()


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in HYBRIDS if family != "lfm2_moe"])
def test_hybrids_of_their_published_sizes_shrink_and_take_the_fast_path(family):
    assert probe(AutoConfig.for_model(family)) == ExecutionPath()


def test_state_of_an_unknown_kind_falls_back_with_a_reason(monkeypatch):
    monkeypatch.setattr(stateful, "_operators_of", lambda _: {})
    path = probe(tiny_config("lfm2"))
    assert (path.attention, path.chunked_head) == ("sdpa", True)
    assert "one document at a time" in path.note


def test_the_probe_calls_no_installed_cuda_kernel(monkeypatch):
    """Some versions of transformers call one whatever the device."""
    own = modeling_lfm2.causal_conv1d_fn
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", wraps(plain_function(own))(fail_with(OSError())))
    caches = (rebinding.global_functions, stateful._operators_of)
    try:
        for cached in caches:
            cached.cache_clear()
        assert probe(tiny_config("lfm2")) == ExecutionPath()
    finally:
        for cached in caches:
            cached.cache_clear()


@pytest.mark.parametrize(
    ("family", "feature"), [("mistral", "window"), ("gemma2", "softcap"), ("gpt_oss", "sinks")]
)
def test_a_feature_that_attention_ignores_is_caught_at_its_real_size(family, feature, monkeypatch):
    real = attention.attend
    monkeypatch.setattr(attention, "attend", lambda *a, **options: real(*a, **options | {feature: None}))
    sizes = {"sliding_window": 4096} | ({"attn_logit_softcapping": 50.0} if feature == "softcap" else {})
    assert probe(tiny_config(family, **sizes)).attention != ExecutionPath().attention


def test_an_unknown_logit_scale_falls_back_to_the_models_own_head(monkeypatch):
    monkeypatch.setattr(families, "_LOGIT_SCALES", {})
    path = probe(tiny_config("granite"))
    assert (path.attention, path.chunked_head) == (ExecutionPath().attention, False)


@pytest.mark.parametrize(
    ("family", "noise"),
    [("llama", "attention_dropout"), ("gpt2", "resid_pdrop"), ("mixtral", "router_jitter_noise")],
)
def test_noise_of_any_name_forbids_shared_rows(family, noise):
    path = probe(tiny_config(family, **{noise: 0.1}))
    assert path.packed
    assert "dropout or noise" in path.unshared


def test_a_model_that_is_wrong_only_on_shared_rows_is_still_packed(monkeypatch):
    real = prepare.document_ranges
    monkeypatch.setattr(prepare, "document_ranges", lambda bounds, shared, **options: real(bounds, **options))
    path = probe(tiny_config("llama"))
    assert path.packed
    assert "with shared prefixes, the loss is off" in path.unshared


def test_an_encoder_is_refused():
    with pytest.raises(ModelError, match="see later ones"):
        probe(AutoConfig.for_model("bert", num_hidden_layers=1))


def test_the_probe_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    probe(tiny_config("llama"))
    assert torch.equal(torch.get_rng_state(), before)


def fail_with(error):
    def fail(*_, **__):
        raise error

    return fail


BIDIRECTIONAL = [tiny_config("bert"), tiny_config("gemma3_text", use_bidirectional_attention=True)]


@pytest.mark.parametrize("config", BIDIRECTIONAL, ids=lambda config: config.model_type)
@pytest.mark.parametrize("failing", ["probe.tiny_model", "probe._reference_outcome"])
def test_a_bidirectional_model_is_refused_whatever_else_fails(config, failing, monkeypatch):
    monkeypatch.setattr(f"hp_models.probing.{failing}", fail_with(ModelError("no copy")))
    with pytest.raises(ModelError, match="see later ones"):
        probe(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_causal_model_without_a_tiny_copy_trains_on_its_own_code(family, monkeypatch):
    monkeypatch.setattr("hp_models.probing.probe.tiny_model", fail_with(ModelError("no copy")))
    path = probe(tiny_config(family))
    assert (path.attention, path.chunked_head) == ("eager", False)
    assert "no copy" in path.note


@pytest.mark.parametrize(
    ("forward", "said"),
    [(fail_with(RuntimeError("needs a GPU")), "needs a GPU"), (lambda _, x: x * torch.nan, "not finite")],
)
def test_a_model_whose_causality_cannot_be_checked_is_refused(forward, said, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    with pytest.raises(ModelError, match=f"cannot be checked.*{said}"):
        probe(tiny_config("llama"))


@pytest.mark.parametrize(
    "failing", ["transformers.models.llama.modeling_llama.LlamaMLP.forward", f"{attention.__name__}.attend"]
)
def test_running_out_of_memory_is_no_verdict(failing, monkeypatch):
    monkeypatch.setattr(failing, lambda *_, **__: torch.empty(1 << 60, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="allocate memory"):
        probe(tiny_config("llama"))
