"""The method and the data sets of a file for TRL's command line."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict

from hp_trainer.convert.conversion import Conversion
from hp_trainer.convert.data_sets import DataSet, as_loaded, first_record, set_sources
from hp_trainer.convert.rules import set_beta

if TYPE_CHECKING:
    from hp_data import Record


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
            if method == "distill" and any(map(c.has, ("lmbda", "seq_kd", "max_new_tokens"))):
                c.facts.add("gkd")  # Only that trainer has these keys, and its defaults differ.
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
    _long_records(c)
    _differences(c)
    if c.method == "simpo" and c.raw("label_smoothing"):
        c.refuse("label_smoothing", "hp's SimPO has no label smoothing.\nRemove it.")
    if c.has("cpo_alpha") and c.method != "simpo":
        c.refuse("cpo_alpha", "of CPO's losses, hp has simpo.\nSet loss_type to that, or use DPO.")
    if "max_length" in c.given and not c.has("max_length"):
        for key in ("data.max_seq_len", "data.too_long"):
            c.settings.pop(key, None)
        c.note(
            "hp's limit is then the model's context, and at most 8,192 tokens: set data.max_seq_len for more."
        )
    if c.method == "distill":
        if c.raw("temperature") is not None:
            c.set("distill.temperature", c.get("temperature", float), "temperature")
        c.note("hp multiplies the divergence by the temperature's square, and needs records with an answer.")


def _long_records(c: Conversion) -> None:
    if c.get("packing", bool) and c.raw("packing_strategy") in ("wrapped", "bfd_split"):
        c.set("data.too_long", "auto", "packing_strategy")
        c.note("A long text is split, and a long conversation keeps the turns that fit.", "packing_strategy")
    elif c.method != "grpo":
        c.set("data.too_long", "cut")


def _differences(c: Conversion) -> None:
    """Tell of TRL's behaviour that no key of the file need switch on."""
    if c.method != "sft":
        c.note("TRL takes a prompt that is a plain string as it is, and hp puts it in the chat template.")
    if c.value("loss.moe_balance_weight") is None and c.raw("router_aux_loss_coef") != 0:
        c.note(
            "For a mixture of experts, TRL adds a load-balancing loss and hp does not. In SFT, "
            "loss.moe_balance_weight adds one.",
            "router_aux_loss_coef",
        )
    if "lora" in c.facts and not c.has("lora_target_modules"):
        c.note("hp adapts every linear layer, and peft often only q_proj and v_proj: see lora.targets.")


def _data(c: Conversion) -> None:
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
    record = first_record(training) if c.method == "sft" else None
    columns = _text_column(c, record) if c.method == "sft" else {}
    training, held_out = ([replace(one, columns=columns) for one in sets] for sets in (training, held_out))
    set_sources(c, name, training, held_out, "dataset_test_split")
    if c.method == "sft":
        _targets(c, "text" if columns else record.shape if record else None)


def _text_column(c: Conversion, record: "Record | None") -> dict[str, str]:
    """TRL learns the text of a record that has no prompt and no turns, whatever else it has."""
    name, row = c.get("dataset_text_field", str) or "text", record.columns if record else {}
    if row.keys() & {"prompt", "messages", "conversations"}:
        return {}
    if name != "text" or name in row:
        c.skip("It is in data.columns.", "dataset_text_field")
        return {"text": name}
    if not record:
        c.note(
            "If the records have a column `text` and no `prompt` or `messages`, TRL learned that text "
            "alone: set data.columns.text=text.",
            "dataset_text_field",
        )
    return {}


def _targets(c: Conversion, shape: str | None) -> None:
    """TRL learns every token of a conversation, and only the completion of a prompt and a completion."""
    if c.get("assistant_only_loss", bool):
        c.set("data.train_on", "assistant", "assistant_only_loss")
    elif (completion := c.get("completion_only_loss", bool)) is not None:
        c.set("data.train_on", "assistant" if completion else "all", "completion_only_loss")
    else:
        c.set("data.train_on", "assistant" if shape == "prompt/completion" else "all", "assistant_only_loss")
        if shape is None:
            c.note(
                "data.train_on=all is what TRL does with messages or text. If the data has the columns "
                "prompt and completion, TRL learned the completion alone: set data.train_on=assistant."
            )
    if shape is None:
        c.note("If the records have images, run hp-vlm-sft in place of hp-text-sft.")
    if c.value("data.train_on") == "assistant" and shape == "prompt/completion":
        c.note("A prompt and a completion that are plain strings get the model's chat template.")
