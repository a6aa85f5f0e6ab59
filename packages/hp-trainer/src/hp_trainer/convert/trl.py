"""The method and the data sets of a file for TRL's command line."""

from dataclasses import replace
from functools import cache, partial

from pydantic import BaseModel, ConfigDict

from hp_trainer.convert.conversion import Conversion
from hp_trainer.convert.data_sets import DataSet, as_loaded, first_shape, set_sources
from hp_trainer.convert.rules import set_beta


class _Entry(BaseModel):
    """One item of `datasets`."""

    model_config = ConfigDict(extra="forbid")

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None


def choose_method(c: Conversion, *, post_training: bool) -> None:
    """Tell the trainer by the keys, since TRL's file does not name it."""
    loss = "loss_type=" + ",".join(c.names("loss_type"))
    for method, signs in c.table.lists["methods"].items():
        if found := [sign.partition("=")[0] for sign in signs.split() if c.has(sign) or sign == loss]:
            if method != "sft":
                c.set("method", method, *found)
            for doubt, shared in c.table.lists["doubts"].items():
                if set(found) <= set(shared.split()):
                    c.note(doubt, *found)
            return
    if post_training:
        c.set("method", "dpo")
        c.note("No key names TRL's trainer, and this is taken for DPO. For KTO, change the method.")
    else:
        c.note("No key names TRL's trainer, and this is taken for SFT. For DPO, convert with hp-post-train.")


def apply_rules(c: Conversion) -> None:
    _data(c)
    set_beta(c, "beta")
    if c.has("max_seq_length"):
        c.set("data.max_seq_len", c.raw("max_seq_length"), "max_seq_length")
    if c.method != "grpo":
        c.set("data.too_long", "cut")
    if c.has("cpo_alpha") and c.method != "simpo":
        c.refuse("cpo_alpha", "of CPO's losses, hp has simpo.\nSet loss_type to that, or use DPO.")
    if "lora" in c.facts and not c.has("lora_target_modules"):
        c.note("hp adapts every linear layer, and peft often only q_proj and v_proj: see lora.targets.")
    if "max_length" in c.given and not c.has("max_length"):
        for key in ("data.max_seq_len", "data.too_long"):
            c.settings.pop(key, None)
        c.note(
            "hp's limit is then the model's context, and at most 8,192 tokens: set data.max_seq_len for more."
        )
    if c.method == "sft":
        _targets(c)
    if c.method == "distill":
        if c.has("temperature"):
            c.set("distill.temperature", c.get("temperature", float), "temperature")
        c.note("hp multiplies the divergence by the temperature's square, and needs records with an answer.")


def _data(c: Conversion) -> None:
    text = c.get("dataset_text_field", str) if c.method == "sft" else None
    columns = {"text": text} if text and text != "text" else {}
    training, held_out = list[DataSet](), list[DataSet]()
    for entry in c.get("datasets", list[_Entry]) or ():
        if entry.fraction is not None:
            c.refuse(
                "datasets",
                "hp does not sample a fraction.\nRemove it, and give the converted sources weights.",
            )
        if entry.columns:
            c.note(
                "hp judges every column; list those that it is to leave out in data.ignore_columns.",
                "datasets",
            )
        training += as_loaded(
            entry.path, subset=entry.name, split=entry.split, files=entry.data_files, folder=entry.data_dir
        )
    name = "datasets" if training else "dataset_name"
    if not training and (path := c.get(name, str)):
        subset, names = (
            c.get("dataset_config", str),
            ("dataset_config", "dataset_train_split", "dataset_test_split"),
        )
        training += as_loaded(path, subset=subset, split=c.get(names[1], str))
        if c.raw("eval_strategy") not in (None, False, "no"):
            held_out += as_loaded(path, subset=subset, split=c.get(names[2], str) or "test")
        c.skip("They are in the sources' addresses.", *names)
    training, held_out = ([replace(one, columns=columns) for one in sets] for sets in (training, held_out))
    set_sources(c, name, training, held_out, "dataset_test_split")
    if columns:
        c.facts.add("text")
        c.skip("It is in data.columns.", "dataset_text_field")


def _targets(c: Conversion) -> None:
    """TRL learns every token of a conversation, and only the completion of a prompt and a completion."""
    shape = cache(partial(first_shape, c))
    if c.get("assistant_only_loss", bool):
        c.set("data.train_on", "assistant", "assistant_only_loss")
    elif (completion := c.get("completion_only_loss", bool)) is not None:
        c.set("data.train_on", "assistant" if completion else "all", "completion_only_loss")
    else:
        c.set(
            "data.train_on", "assistant" if shape() == "prompt/completion" else "all", "assistant_only_loss"
        )
        if shape() is None:
            c.note(
                "data.train_on=all is what TRL does with messages or text. If the data has the columns "
                "prompt and completion, TRL learned the completion alone: set data.train_on=assistant."
            )
    if shape() is None:
        c.note("If the records have images, run hp-vlm-sft in place of hp-text-sft.")
    if c.value("data.train_on") == "assistant" and shape() == "prompt/completion":
        c.note("A prompt and a completion that are plain strings get the model's chat template.")
