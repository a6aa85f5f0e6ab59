"""Brings what earlier releases stored in a checkpoint up to date. The tables here never change."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from hp_data import servable_template
from hp_models import ModelSource, TokenizerEdits, special_text_tokens

OLD_READER = (
    "The run began with hp 0.1, which read some data wrongly: it left out columns such as reasoning, context "
    "and labels, learned turns that were marked as context, chose other files in a folder, learned unknown "
    "structures as JSON, and misplaced targets on some chat templates."
)
# Version 0.1 lacked these keys about the model, and did what these values do.
_LATER_KEYS: dict[str, Any] = {"model.quantization": "auto", "lora.experts": False, "lora.use_rslora": False}
# Identities were keyed by sentences.
_IDS = {
    "the model's weights (model.name_or_path)": "weights",
    "the model's config.json (model.name_or_path)": "model_config",
    "the model's chat template (model.name_or_path)": "chat_template",
    "the model's tokenizer.json (model.name_or_path)": "tokenizer",
    "the processor's settings (model.name_or_path, data.processor)": "processor",
    "the data's tokens (data.source, or the model's tokenizer or chat template)": "tokens",
    "the records that each source gives an epoch (the weights in data.source)": "draws",
    "the records' columns, which the reward functions see (data.source)": "columns",
    "the evaluation data, under checkpoint.export=best": "evaluation",
    "the algorithm, by its app": "algorithm",
    "the reward functions": "rewards",
    "the number of data-parallel ranks, under training.loss_aggregation=rank_average": "dp_ranks",
}


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a state.json as this release writes it."""

    def by_ids(facts: Mapping[str, Any]) -> dict[str, Any]:
        return {_IDS.get(key) or key.replace("the model in ", "model:"): v for key, v in facts.items()}

    run, step = state["run"], state["progress"]["step"]
    keyed = {"identity": _LATER_KEYS | by_ids(run["identity"]), "tokenizer": by_ids(run.get("tokenizer", {}))}
    counters = {"steps": step, "updates": step - state["progress"].get("skipped", 0)}
    return {"counters": counters} | state | {"run": run | keyed}


def drop_unread_adapter(source: ModelSource, identity: Mapping[str, Any]) -> None:
    """Leave out an adapter beside the source's weights, if the run began without it, as 0.1's runs did."""
    if "weights" in identity and (source.revision or (source.folder / "adapter_config.json").is_file()):
        bare = copy.copy(source)
        bare.adapter_files = []
        if identity["weights"] == bare.weights_digest()[:16]:
            source.adapter_files = []


def upgraded_edits(
    saved: Mapping[str, Any], source: ModelSource, new_tokens: Collection[str]
) -> TokenizerEdits:
    """Return stored edits with the special tokens to print, and with a template that llama.cpp loads."""
    edits = TokenizerEdits(**saved)
    if "printed_tokens" not in saved and new_tokens:
        special = special_text_tokens(source.tokenizer, {*edits.end_tokens, *source.stop_token_ids}).values()
        printed = [
            token for token in special if token in new_tokens and token not in str(edits.chat_template)
        ]
        edits = replace(edits, printed_tokens=printed)
    return with_servable_template(edits, source)


def with_servable_template(edits: TokenizerEdits, source: ModelSource) -> TokenizerEdits:
    """Return the edits with a template that llama.cpp loads. Some that earlier releases stored do not."""
    template = edits.chat_template or source.tokenizer.chat_template
    if isinstance(template, str) and (mended := servable_template(template)) != template:
        return replace(edits, chat_template=mended)
    return edits
