"""Quantized checkpoints, and their decoded weights, made without hp."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hp_kernels import bitsandbytes
from hp_testkit import oracle

FP8_BLOCK = (12, 8)  # The rows of most matrices end inside a block.


def nf4(weight, **options):
    options = {"blocksize": 64, "quant_type": "nf4", "compress_statistics": True} | options
    return bitsandbytes().quantize_4bit(weight.detach(), **options)


def save_like(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(
        {key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def in_bf16(source, folder):
    tensors = {key: tensor.bfloat16() for key, tensor in load_file(source / "model.safetensors").items()}
    return save_like(source, folder, tensors, dtype="bfloat16")


def dequantized(source, dtype=torch.float32):
    """The plain model in fp32, with each matrix of its layers rounded to NF4 from `dtype`."""
    model = oracle.load(source)
    linear = {m.weight for m in model.modules() if type(m).__name__.endswith(("Linear", "Conv1D"))}
    for name, weight in model.named_parameters():
        routes = name.endswith(("router.weight", ".gate.weight"))
        stacked = ".experts." in name and weight.ndim == 3
        if (weight in linear or stacked) and not routes and any(map(str.isdigit, name.split("."))):
            weight.data = bitsandbytes().dequantize_4bit(*nf4(weight.to(dtype))).float().view(weight.shape)
    return model


def _four_bit(key, weight, **options):
    codes, state = nf4(weight, **options)
    stored = {f"{key}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
    return stored | {key: codes}, bitsandbytes().dequantize_4bit(codes, state)


def _fp8(key, weight, block=FP8_BLOCK):
    rows, columns = block or weight.shape
    row, column = torch.arange(len(weight))[:, None] // rows, torch.arange(weight.shape[1]) // columns
    scales = (torch.rand(row.max() + 1, column.max() + 1) + 1) / 400
    codes = (weight / scales[row, column]).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = {key: codes, f"{key}_scale_inv": scales if block else scales[0, 0]}
    if not block:
        stored[key.replace("weight", "activation_scale")] = torch.tensor(0.1)
    return stored, codes.float() * scales[row, column]


def _mxfp4(key, weight):
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(
        blocks, scales
    ).float()


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SCHEMES = {
    "nf4": (_four_bit, {}, BNB),
    "fp4": (
        _four_bit,
        {"quant_type": "fp4", "compress_statistics": False},
        BNB | {"bnb_4bit_quant_type": "fp4"},
    ),
    "fp8": (_fp8, {}, {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}),
    "fp8 by tensor": (_fp8, {"block": None}, {"quant_method": "fp8", "weight_block_size": None}),
    "mxfp4": (_mxfp4, {}, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
}


def quantized_and_decoded(source, folder, scheme):
    """Two folders of the same model. The last layer's `o_proj` is left out, as mixed checkpoints do."""
    (quantize, options, settings), stored, decoded = SCHEMES[scheme], {}, {}
    torch.manual_seed(0)
    for key, weight in load_file(source / "model.safetensors").items():
        chosen = weight.ndim == (3 if scheme == "mxfp4" else 2) and ".layers." in key
        left = key.endswith((".gate.weight", "1.self_attn.o_proj.weight"))
        own, decoded[key] = (
            quantize(key, weight, **options) if chosen and not left else ({key: weight}, weight)
        )
        stored |= own
    return (
        save_like(source, folder / "quantized", stored, quantization_config=settings),
        save_like(source, folder / "decoded", decoded),
    )
