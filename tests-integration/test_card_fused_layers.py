"""Generation's small Triton kernels: interpreted against fp64, compiled for real cards, and counted."""

import copy
import math
import warnings
from collections import Counter
from contextlib import ExitStack
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import hp_trainer
from card_jobs import LORA, Kind, job
from hp_kernels import Strategy, choose_tokens, fused_gated_activation, fused_rms_norm, fused_rope
from hp_kernels.decoding.choice import noise_size
from hp_models import fuse_for_generation
from hp_sampling.engine.decoder import Decoder
from hp_testkit.cuda import compiler, counting, needs_emulator, run_on
from hp_testkit.tiny import tiny_model
from runs import nested

pytestmark = [needs_emulator, pytest.mark.cards]
DTYPES = torch.bfloat16, torch.float16, torch.float32


def random(dtype, *shape):
    return (3 * torch.randn(shape)).to(dtype).cuda()


def exact(tensor):
    return tensor.cpu().double()


def assert_rounded_once(found, expected, dtype):
    """The torch forms of gates and RoPE round twice, so a fallback fails this too."""
    assert found.dtype == dtype
    torch.testing.assert_close(exact(found), expected, rtol=torch.finfo(dtype).eps / 2 + 4e-6, atol=1e-5)


def far_apart(dtype, width):
    """Three rows, the last of which begins past 2^31 elements. A host maps only what is touched."""
    block = torch.empty(2 * (distance := (1 << 30) + 16) + width, dtype=dtype, device="cuda")
    return block.as_strided((3, width), (distance, 1)).copy_(random(dtype, 3, width))


def check_norm(x, weight, offset):
    expected = F.rms_norm(exact(x), weight.shape, exact(weight) + offset, 0.1)
    assert_rounded_once(fused_rms_norm(x, weight, 0.1, offset), expected, x.dtype)


def check_gate(gate, up):
    for name, active in (
        ("silu", F.silu(exact(gate))),
        ("gelu_tanh", F.gelu(exact(gate), approximate="tanh")),
    ):
        assert_rounded_once(fused_gated_activation(gate, up, name), active * exact(up), gate.dtype)


def check_rope(query, key, cos, sin):
    for found, x in zip(fused_rope(None, query, key, cos, sin), (query, key), strict=True):
        low, high = exact(x).chunk(2, -1)
        expected = exact(x) * exact(cos)[:, None] + torch.cat([-high, low], -1) * exact(sin)[:, None]
        assert_rounded_once(found, expected, x.dtype)


def check_choice(dtype, size):
    logits = (3 * torch.randn(5, size)).to(dtype)
    logits[1, : size // 2] = -math.inf
    logits[2, [size // 3, size // 3 + 1, -1]] = 20  # The first of a tie wins.
    logits[3, -1], logits[4, size // 2] = 30, math.nan
    settings = torch.cat([torch.tensor([[0.0, 1]] * 5), torch.empty(5, noise_size(size)).exponential_()], 1)
    settings[:2, 0] = 0.7
    found = exact(choose_tokens(logits.cuda(), settings.cuda(), Strategy.TEMPERATURE))
    tokens = found[:, :1].long()
    assert tokens[2:4, 0].tolist() == [size // 3, size - 1] and 0 <= tokens[4] < size
    expected = logits.double().log_softmax(1).gather(1, tokens)
    torch.testing.assert_close(found[:, 1:2], expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    expected = (logits[:2].double() / 0.7).log_softmax(1).gather(1, tokens[:2])
    torch.testing.assert_close(found[:2, 2:3], expected, rtol=1e-5, atol=1e-5)


@torch.no_grad()
def check_against_fp64(dtypes=DTYPES):
    """Check each kernel on the device `cuda`, which may be a real one with 5 GB free."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*slower")
        for dtype in dtypes:
            for x, offset in [
                (random(dtype, 1, 1, 1024), 0),
                (random(dtype, 3, 5121)[:, 1:], 1),
                (random(dtype, 2, 5, 3, 128).transpose(1, 2), 1),
                (random(dtype, 2, 3, 2, 3, 80)[..., 40:], 0),
                (random(dtype, 40, 7).T, 0),
                (1000 * random(dtype, 40), 0),  # Its squares overflow in fp16.
            ]:
                check_norm(x, random(dtype, x.shape[-1]) / 8, offset)
            check_norm(random(dtype, 3, 40), random(torch.float32, 40), 1)
            check_gate(random(dtype, 1, 1, 3072), random(dtype, 1, 1, 3072))
            check_gate(*random(dtype, 2, 3, 2 * 1027).chunk(2, -1))
            check_gate(30 * random(dtype, 9, 5).T, random(dtype, 5, 9))
            for batch, tokens, heads, width, tables in [
                (1, 1, 16, 128, 1),
                (3, 1, 9, 256, 3),
                (2, 5, 3, 80, 1),
            ]:
                both = random(dtype, batch, tokens, heads + 2, width).transpose(1, 2)
                cos, sin = random(dtype, tables, tokens, width), random(dtype, tables, tokens, 2 * width)
                check_rope(both[:, :heads], both[:, heads:].contiguous(), cos, sin[..., width:])
            for size in (100, 9001):
                check_choice(dtype, size)
        check_choice(dtypes[0], 151936)
        x = far_apart(torch.float16, 40)
        check_norm(x, x[0], 0)
        check_gate(x, x)
        check_rope(x[None, None], x[None, None], x[None], x[None])


def test_the_interpreted_kernels_equal_plain_torch():
    run_on("H100", check_against_fp64, inductor=True)


def compile_for(dtype):
    """Return all that is compiled. Other rows, heads, strides and addresses must compile nothing."""
    compiler.install(interpret=False)
    hp, found = torch.ops.hp, []

    def launch(op, width, rows, shift):
        kind = torch.float32 if op is hp.log_softmax else dtype
        x = torch.empty(rows, 1 + shift, 2 + shift, width + shift, dtype=kind, device="cuda")[..., shift:]
        given = {
            hp.rms_norm: (x, x[0, 0, 0], 1e-6, shift),
            hp.gated_activation: (x, x, "gelu_tanh" if shift else "silu"),
            hp.rope: (x, x[:, :, :1], x[:, :, 0], x[:, :, 1]),
            hp.log_softmax: (x[:, 0, 0],),
        }
        op(*given[op])

    for op, widths, count in [
        (hp.rms_norm, (64, 128, 1024, 2880, 5120, 16384), 1),
        (hp.gated_activation, (3072,), 1),
        (hp.rope, (64, 80, 128, 256, 512), 1),
        (hp.log_softmax, (50257, 151936, 262144), 2),
    ]:
        with compiler.compiling_launches(op.default) as kernels:
            for width, (rows, shift) in product(widths, [(16, 0), (1, 1), (7, 3)]):
                launch(op, width, rows, shift)
        assert len(kernels) == count * len(widths), op
        found += [compiler.measure(one.name, one) for one in kernels]
    return found


@pytest.mark.parametrize(
    ("card", "dtype"), [("T4", torch.float16), ("H100", torch.bfloat16), ("A100", torch.float32)], ids=str
)
def test_the_kernels_compile_once_and_spill_nothing(card, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    print(cubins := run_on(card, compile_for, dtype))
    assert not any(cubin.spilled for cubin in cubins)


def launches_of_a_layer(config):
    """Return what the first layer launches in the captured decoding step."""
    found, compute = [], Decoder._compute

    def counted(decoder, *given):
        layer, stack = decoder._runner.model.model.layers[0], ExitStack()
        with (
            layer.register_forward_pre_hook(lambda *_: found.append(stack.enter_context(counting()))),
            layer.register_forward_hook(lambda *_: stack.close()),
        ):
            return compute(decoder, *given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "_compute", counted)
        hp_trainer.Trainer(nested(config)).sample([[5, 9, 20], [7, 8]], 1, 3, temperature=0)
    return found[-1].launches


LAYER = Counter(mm=7, paged_attention=2, rms_norm=2, rope=1, gated_activation=1, add=2)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (Kind({}), {}),
        (Kind({}, "qwen3"), {"rms_norm": 2}),
        (Kind({}, "gemma3_text"), {"rms_norm": 4}),
        (Kind(LORA, "qwen3"), {"rms_norm": 2, "mm": 7, "addmm_": 7}),
        (Kind(LORA | {"lora.dropout": 0.1}), {"mm": 7, "addmm_": 7}),
    ],
    ids=["llama", "qwen3", "gemma3", "lora", "lora with dropout"],
)
def test_a_layer_launches_one_kernel_for_each_norm_gate_and_rope(kind, more, config, models, tmp_path):
    config = job(kind, config, models, tmp_path)[1]
    config = {key: value for key, value in config.items() if not key.startswith(("data.", "output_dir"))}
    print(launches := run_on("H100", launches_of_a_layer, config), launches.total())
    assert launches == LAYER + Counter(more)


@torch.no_grad()
def compare_with_the_plain_model(family, broken=False):
    """Return the warnings, once the fused model has given the plain one's logits without any C++."""
    from hp_kernels.cpu import tokenwise

    torch.manual_seed(0)
    plain, ids = tiny_model(family).eval(), torch.randint(20, 100, (2, 7))
    model = copy.deepcopy(plain).cuda()
    with (
        pytest.MonkeyPatch.context() as patch,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        patch.delattr(tokenwise, "CHECK")
        if broken:
            patch.setattr(torch.ops.hp, "rms_norm", lambda x, *_: x)
        fuse_for_generation(model)
        torch.testing.assert_close(model(ids.cuda()).logits.cpu(), plain(ids).logits, rtol=1e-4, atol=1e-4)
    return [str(one.message) for one in caught if "slower" in str(one.message)]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_fused_model_gives_its_own_logits(family):
    assert run_on("H100", compare_with_the_plain_model, family, inductor=True) == []


@torch.no_grad()
def compare_under_peft():
    """peft puts an adapter that hp cannot reproduce on a model that is already fused."""
    from peft import LoraConfig, get_peft_model

    found, ids = [], torch.randint(20, 100, (2, 7)).cuda()
    for fused in (False, True):
        torch.manual_seed(0)
        model = tiny_model("qwen3")
        if fused:
            fuse_for_generation(model)
        saved = ["input_layernorm"]
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", modules_to_save=saved))
        for parameter in filter(lambda one: one.requires_grad, model.parameters()):
            parameter.normal_(std=0.3)
        found.append(model.cuda().eval()(ids).logits.cpu())
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_peft_can_adapt_a_fused_model():
    run_on("H100", compare_under_peft)


def test_a_wrong_kernel_falls_back_with_one_line():
    assert run_on("H100", compare_with_the_plain_model, "llama", True) == [
        "the kernel for RMSNorm is off on cuda:0, which is slower: it gives other results than the reference"
    ]
