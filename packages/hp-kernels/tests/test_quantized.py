"""Packed weights against bitsandbytes' own functions."""

import pytest
import torch

from hp_kernels import MXFP4, BlockFP8, FourBit, bitsandbytes, quantized_matmul
from hp_kernels.quantized import formats, op
from hp_testkit.cuda import counting, needs_emulator, run_on


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(130, 192), (7, 33), (3, 40, 48)])
def test_nf4_in_chunks_is_bitsandbytes_on_the_whole_tensor(shape, dtype, monkeypatch):
    monkeypatch.setattr(formats, "_CHUNK", 1024)
    library, weight, stored = bitsandbytes(), torch.randn(shape).to(dtype), FourBit(shape, dtype)
    codes, state = library.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    decoded = stored.decode(stored.encode(weight), torch.float32)
    assert torch.equal(decoded, library.dequantize_4bit(codes, state).float())


@pytest.mark.parametrize(
    "stored", [FourBit((70, 33), torch.bfloat16), BlockFP8((70, 33), 8), MXFP4((3, 64, 9))]
)
def test_the_shared_buffer_holds_the_same_weight(stored, monkeypatch):
    monkeypatch.setattr(formats, "_CHUNK", 256)
    monkeypatch.setattr(op, "_LARGE", 0)
    parts = {name: (100 * torch.rand(count)).to(dtype) for name, (count, dtype) in stored.layout().items()}
    first, second = (op.dequantize_briefly(stored.pack(parts), stored, torch.float32) for _ in range(2))
    assert first.data_ptr() == second.data_ptr()
    assert torch.equal(second, stored.decode(stored.pack(parts), torch.float32))


def test_the_threads_do_not_change_a_weight():
    stored, weights = FourBit((2048, 2048), torch.float32), torch.randn(4, 2048, 2048)
    alone = [stored.encode(weight) for weight in weights]
    torch.set_num_threads(2)
    assert all(map(torch.equal, map(stored.encode, weights), alone))
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("transposed", [False, True])
def test_a_compiled_matmul_saves_only_the_packed_weight(transposed):
    stored = FourBit((64, 64), torch.float32)
    packed, x = stored.encode(torch.randn(64, 64)), torch.randn(2, 5, 64, requires_grad=True)
    saved, weight = [], stored.decode(packed, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype) or t, lambda t: t):
        out = torch.compile(quantized_matmul, backend="aot_eager", fullgraph=True)(
            x, packed, stored, transposed=transposed
        )
    expected = x @ (weight.T if transposed else weight)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (out, expected)))
    assert saved == [torch.uint8]


def on_the_card(weight, x):
    device, stored = torch.device("cuda"), FourBit(tuple(weight.shape), weight.dtype)
    with counting() as encoding:
        packed = stored.encode(weight, device)
    assert encoding.uploaded >= weight.nbytes > 3 * encoding.downloaded
    products = []
    for rows in (x[:3].to(device), x.to(device)):
        quantized_matmul(rows, on_card := packed.to(device), stored, transposed=True)
        with counting() as used:
            out = quantized_matmul(rows, on_card, stored, transposed=True)
        assert not used.waits and "copy_" not in used.launches
        products.append((out.cpu(), "gemm_4bit" in used.launches))
    return packed, products


@needs_emulator
def test_a_t4_quantizes_as_a_cpu_does_and_decodes_no_weight_for_few_tokens():
    stored, x = FourBit((130, 192), torch.bfloat16), torch.randn(80, 192).half()
    weight = torch.randn(stored.shape).bfloat16()
    packed, ((few, fused), (many, also_fused)) = run_on("T4", on_the_card, weight, x)
    assert torch.equal(packed, stored.encode(weight)) and (fused, also_fused) == (True, False)
    expected = x.float() @ stored.decode(packed, torch.float32).T
    torch.testing.assert_close([few.float(), many.float()], [expected[:3], expected], rtol=0, atol=0.15)
