"""What makes an export a reward model that `AutoModelForSequenceClassification` loads."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from hp_models.architecture.modules import SCORE_WEIGHT
from hp_models.features.score import classifier_class
from hp_models.io.chat_templates import edited
from hp_models.io.loader import PretrainedLoader
from hp_models.io.served_files import TokenizerEdits
from hp_models.io.source import ModelSource


def with_score(
    tensors: Iterable[tuple[str, Tensor]], score: Tensor, start: PretrainedLoader
) -> Iterator[tuple[str, Tensor]]:
    """Yield a language model's tensors with the score's weight in place of the vocabulary's head."""
    renamed, dtype = start.head_keys() | {SCORE_WEIGHT: None}, score.dtype
    for key, tensor in tensors:
        if name := renamed.get(key, key):
            dtype = tensor.dtype if tensor.ndim > 1 else dtype
            yield name, tensor
    yield SCORE_WEIGHT, score.to(dtype)


def describe_classifier(source: ModelSource, folder: Path, edits: TokenizerEdits) -> None:
    """Edit the files that `write_served_files` wrote."""
    pad = edits.scored_before
    assert pad is not None
    with edited(folder / "config.json") as config:
        config["architectures"] = [classifier_class(source.config).__name__]
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "pad_token_id": pad}
        config.pop("num_labels", None)
        (config.get("text_config") or config)["pad_token_id"] = pad
    with edited(folder / "tokenizer_config.json") as settings:
        if source.tokenizer.pad_token_id is None:
            is_new = pad == edits.eos_token_id
            settings["pad_token"] = edits.eos_token if is_new else source.tokenizer.convert_ids_to_tokens(pad)
    (folder / "generation_config.json").unlink(missing_ok=True)
