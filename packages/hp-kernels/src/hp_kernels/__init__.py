"""Fused operators for PyTorch. Each checks itself against plain torch, and falls back to it if it differs."""

from hp_kernels._compat import compiler_is_disabled
from hp_kernels.attention.op import attend, attention_workspace
from hp_kernels.attention.ranges import AttentionRange, document_ranges
from hp_kernels.attention.static import StaticDocuments
from hp_kernels.checks import build_ahead, check_attention, check_cpu_layers, has_cpu_layers
from hp_kernels.cpu.experts import fused_grouped_linear
from hp_kernels.cpu.matmul import add_product, linear_forward, use_own_matmul
from hp_kernels.cross_entropy.op import FusedCrossEntropy
from hp_kernels.decoding.attention import paged_attention
from hp_kernels.decoding.choice import Strategy, choose_tokens, noise_size
from hp_kernels.decoding.pages import PAGE, Pages, PageTable, Scoring
from hp_kernels.decoding.states import convolution_step, delta_rule_step
from hp_kernels.fp8 import convert_to_fp8
from hp_kernels.fp32_sums import sum_gradients_in_fp32
from hp_kernels.gradient_sums import gradient_claim, gradient_sum, set_gradient_sum
from hp_kernels.grouped.op import grouped_matmul, grouped_workspace, torch_reads_group_sizes
from hp_kernels.in_graphs import TOKENWISE
from hp_kernels.layers import (
    fused_embedding,
    fused_gated_activation,
    fused_linear,
    fused_lora_linear,
    fused_rms_norm,
    fused_rope,
)
from hp_kernels.quantized.formats import MXFP4, BlockFP8, FourBit, WeightFormat, bitsandbytes
from hp_kernels.quantized.op import dequantize, quantized_matmul, quantized_workspace
from hp_kernels.recurrent.layers import (
    causal_conv,
    gated_delta_rule,
    gated_linear_attention,
    selective_scan,
    with_history,
)
from hp_kernels.recurrent.op import recurrence_workspace
from hp_kernels.replay.capture import Replay, can_capture, capture
from hp_kernels.self_check import SelfCheck, require_close, require_compiler

__all__ = [
    "MXFP4",
    "PAGE",
    "TOKENWISE",
    "AttentionRange",
    "BlockFP8",
    "FourBit",
    "FusedCrossEntropy",
    "PageTable",
    "Pages",
    "Replay",
    "Scoring",
    "SelfCheck",
    "StaticDocuments",
    "Strategy",
    "WeightFormat",
    "add_product",
    "attend",
    "attention_workspace",
    "bitsandbytes",
    "build_ahead",
    "can_capture",
    "capture",
    "causal_conv",
    "check_attention",
    "check_cpu_layers",
    "choose_tokens",
    "compiler_is_disabled",
    "convert_to_fp8",
    "convolution_step",
    "delta_rule_step",
    "dequantize",
    "document_ranges",
    "fused_embedding",
    "fused_gated_activation",
    "fused_grouped_linear",
    "fused_linear",
    "fused_lora_linear",
    "fused_rms_norm",
    "fused_rope",
    "gated_delta_rule",
    "gated_linear_attention",
    "gradient_claim",
    "gradient_sum",
    "grouped_matmul",
    "grouped_workspace",
    "has_cpu_layers",
    "linear_forward",
    "noise_size",
    "paged_attention",
    "quantized_matmul",
    "quantized_workspace",
    "recurrence_workspace",
    "require_close",
    "require_compiler",
    "selective_scan",
    "set_gradient_sum",
    "sum_gradients_in_fp32",
    "torch_reads_group_sizes",
    "use_own_matmul",
    "with_history",
]
