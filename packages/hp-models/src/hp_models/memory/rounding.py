"""Gives a plain transformers model the quantized weights that an adapter was trained on."""

from transformers import PreTrainedModel

from hp_models.architecture.build import build_model
from hp_models.architecture.modules import decoder_blocks
from hp_models.features.moe import Routers
from hp_models.io.loader import PretrainedLoader
from hp_models.io.source import ModelSource
from hp_models.memory.quantized import quantizable


def round_as_trained(model: PreTrainedModel, source: ModelSource) -> None:
    """Round the base of the adapter that `source` names as training did, before peft adds that adapter.

    The weights keep their type and their size. Nothing changes unless it was trained on NF4.
    """
    if not (source.continued and source.continued.quantization):
        return
    plain = build_model(source.config, trust_remote_code=source.trust_remote_code).requires_grad_(False)
    names = quantizable(plain, decoder_blocks(plain), Routers(plain, for_balance=False).names.values())
    loader = PretrainedLoader(source, plain, to_nf4=names)
    for name in names:
        model.get_parameter(name).data.copy_(loader.value(name))
