"""A reward model's head: one output, on the decoder's last hidden state, as in transformers' classifiers."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hp_models.architecture.modules import SCORE, SCORE_WEIGHT
from hp_models.errors import ModelError


def is_classifier(config: PreTrainedConfig) -> bool:
    """Return whether a model's files are a sequence classifier's, such as a reward model's."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def classifier_class(config: PreTrainedConfig) -> Any:
    classes: Any = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if type(config) not in classes:
        raise ModelError(
            f"transformers has no sequence classifier for {config.model_type}, so nothing could load such a "
            "reward model.\nName a model of another family."
        )
    return classes[type(config)]


def to_score(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the config of the language model that gets the head. A classifier's files have no other head."""
    config, is_new = copy.deepcopy(config), not is_classifier(config)
    if not is_new and config.num_labels != 1:
        raise ModelError(f"the model is a classifier of {config.num_labels} labels.\nName its base.")
    labelled = copy.deepcopy(config)
    labelled.num_labels = 1
    with torch.device("meta"):
        classifier = classifier_class(config)(labelled)
    own = {id(parameter) for parameter in classifier.base_model.parameters()}
    if (added := [name for name, p in classifier.named_parameters() if id(p) not in own]) != [SCORE_WEIGHT]:
        raise ModelError(
            f"the classifier of {config.model_type} adds {', '.join(added)}, and hp trains {SCORE_WEIGHT}.\n"
            "Name a model of another family."
        )
    if not is_new:
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = True
    return config


class ScoreHead:
    """The model keeps its vocabulary's head, which never runs on a token."""

    def __init__(self, model: PreTrainedModel) -> None:
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        for parameter in (one for one in head.parameters() if one is not embedding.weight):
            parameter.requires_grad_(False)
        like = head.weight
        self._layer = nn.Linear(like.shape[1], 1, bias=False, device="meta", dtype=like.dtype)
        self._layer.to_empty(device=like.device)
        self.start = torch.zeros(1, like.shape[1])

    def attach(self, model: PreTrainedModel) -> None:
        model.add_module(SCORE, self._layer)

    def initial_weights(self) -> Iterator[tuple[str, Tensor]]:
        yield SCORE_WEIGHT, self.start.clone()


def record_last_hidden(model: PreTrainedModel, hooks: ExitStack) -> list[Tensor]:
    """Return a list that gains the decoder's output, which some families scale before their own head."""
    found: list[Tensor] = []
    hooks.enter_context(model.get_decoder().register_forward_hook(lambda _, __, out: found.append(out[0])))
    return found
