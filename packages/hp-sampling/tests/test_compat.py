from hp_sampling._compat import attention_implementation
from hp_testkit.tiny import tiny_model


def test_the_attention_implementation_is_switched_and_put_back():
    model = tiny_model("llama")
    with attention_implementation(model, "sdpa"):
        assert model.model.layers[0].self_attn.config._attn_implementation == "sdpa"
    assert model.config._attn_implementation == "eager"
