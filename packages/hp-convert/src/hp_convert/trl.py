"""The method and the data sets of a file for TRL's command line."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from hp_convert.conversion import Conversion
from hp_convert.data_sets import set_sources
from hp_convert.rules import set_beta, stop_at_long_records
from hp_convert.sources import DataSet, as_loaded, is_on_this_machine


class _Entry(BaseModel, extra="forbid"):
    """One item of `datasets`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | None = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None


def choose_method(c: Conversion, *, post_training: bool) -> None:
    """Tell the trainer by the keys, since TRL's file does not name it."""
    values = {f"{name}={','.join(c.names(name))}".lower() for name in ("loss_type", "lora_task_type")}
    for method, signs in c.table.lists["methods"].items():
        signs = f"{signs} {c.table.lists['further_signs'].get(method, '')}"
        if found := [sign.partition("=")[0] for sign in signs.split() if c.has(sign) or sign in values]:
            if method != "sft":
                c.set("method", method, *found)
            if method == "distill" and any(map(c.has, ("lmbda", "seq_kd", "max_new_tokens"))):
                c.facts.add("gkd")  # Only that trainer has these keys, and its defaults differ.
            for doubt, shared in c.table.lists["doubts"].items():
                if set(found) <= set(shared.split()):
                    c.note(doubt, *found)
            return
    if post_training:
        c.set("method", c.table.lists["post_training"]["method"])
        c.note(c.table.lists["post_training"]["note"])
    else:
        c.note("No key names TRL's trainer, and this is taken for SFT. For DPO, convert with hp-post-train.")


def apply_rules(c: Conversion) -> None:
    set_data(c, *data_sets(c))
    set_the_rest(c)


def set_the_rest(c: Conversion) -> None:
    """Set what is not about the data sets."""
    set_beta(c, "beta")
    if c.has("max_seq_length"):
        c.set("data.max_seq_len", c.raw("max_seq_length"), "max_seq_length")
    _long_records(c)
    _differences(c)
    if "lora" in c.facts and not c.has("lora_target_modules"):
        c.set("lora.targets", _pefts_targets(c))
    if c.method == "simpo" and c.raw("label_smoothing"):
        c.refuse("label_smoothing", "hp's SimPO has no label smoothing.\nRemove it.")
    if c.has("cpo_alpha") and c.method != "simpo":
        c.refuse("cpo_alpha", "of CPO's losses, hp has simpo.\nSet loss_type to that, or use DPO.")
    if "max_length" in c.given and not c.has("max_length"):
        for key in ("data.max_seq_len", "data.too_long"):
            c.settings.pop(key, None)
        c.skip("hp's limit then fits the data, up to the model's context.", "max_length")
    if c.method == "distill":
        if c.raw("temperature") is not None:
            c.set("distill.temperature", c.get("temperature", float), "temperature")
        c.note("hp multiplies the divergence by the temperature's square, and needs records with an answer.")


def _long_records(c: Conversion) -> None:
    if c.get("packing", bool) and c.raw("packing_strategy") in ("wrapped", "bfd_split"):
        c.set("data.too_long", "auto", "packing_strategy")
        c.note("A long text is split. At a long conversation, hp stops before it trains.", "packing_strategy")
    elif c.method != "grpo":
        c.set("data.too_long", "drop" if c.method == "reward" else "cut")
    elif c.raw("max_prompt_length"):
        stop_at_long_records(c, "cuts off a long prompt's start", "max_prompt_length")


def _pefts_targets(c: Conversion) -> list[str]:
    """Return the modules that peft adapts by default. Most families have these, and others are refused."""
    usual, model = ["q_proj", "v_proj"], str(c.value("model.name_or_path"))
    if not is_on_this_machine(str(Path(model, "config.json"))):
        c.note("peft adapts other layers than lora.targets in a few families, such as GPT-2 and Phi.")
        return usual
    return c.lookups.peft_targets(model) or usual


def _differences(c: Conversion) -> None:
    """Tell of TRL's behaviour that no key of the file need switch on."""
    if c.method != "sft" and "user" not in (c.value("data.columns") or ()):
        c.note("TRL takes a prompt that is a plain string as it is, and hp puts it in the chat template.")
    if c.value("loss.moe_balance_weight") is None and c.raw("router_aux_loss_coef") != 0:
        c.note(
            "For a mixture of experts, TRL adds a load-balancing loss and hp does not. In SFT, "
            "loss.moe_balance_weight adds one.",
            "router_aux_loss_coef",
        )


def data_sets(c: Conversion) -> tuple[str, list[DataSet], list[DataSet]]:
    """Return the key that names the data, and the sources for training and for evaluation."""
    training, held_out = list[DataSet](), list[DataSet]()
    for entry in c.get("datasets", list[_Entry]) or ():
        if entry.fraction is not None:
            c.refuse(
                "datasets",
                "hp does not sample a fraction.\nRemove it, and give the converted sources weights.",
            )
        found = as_loaded(
            c.lookups,
            entry.path,
            subset=entry.name,
            split=entry.split,
            files=entry.data_files,
            folder=entry.data_dir,
        )
        training += (replace(one, also_reads=entry.columns or ()) for one in found)
    name = "datasets" if training else "dataset_name"
    if not training and (path := c.get(name, str)):
        subset = c.get("dataset_config", str)
        names = ("dataset_config", "dataset_train_split", "dataset_test_split")
        training += as_loaded(c.lookups, path, subset=subset, split=c.get(names[1], str))
        if c.raw("eval_strategy") not in (None, False, "no"):
            held_out += as_loaded(c.lookups, path, subset=subset, split=c.get(names[2], str) or "test")
        c.skip("They are in the sources' addresses.", *names)
    return name, training, held_out


def set_data(c: Conversion, name: str, training: list[DataSet], held_out: list[DataSet]) -> None:
    """Set the sources, and in SFT the targets. A source's `also_reads` has its selected columns, if any."""
    # These columns reach TRL's trainer. There are none if they are not known.
    columns = set(training[0].also_reads or training[0].first_row) if training else set()
    text = _text_column(c, columns) if c.method == "sft" else {}

    def as_read(one: DataSet) -> DataSet:
        has_tools = c.method != "grpo" and (not one.also_reads or "tools" in one.also_reads)
        return replace(one, columns=text or one.columns, also_reads=["tools"] if has_tools else [])

    set_sources(c, name, list(map(as_read, training)), list(map(as_read, held_out)), "dataset_test_split")
    if c.method == "sft":
        _targets(c, {"text"} if text else columns)


def _text_column(c: Conversion, columns: set[str]) -> dict[str, str]:
    """TRL learns the text of a record that has no prompt and no turns, whatever else it has."""
    name = c.get("dataset_text_field", str) or "text"
    if columns & {"prompt", "messages", "conversations"}:
        return {}
    if name != "text" or name in columns:
        c.skip("It is in data.columns.", "dataset_text_field")
        return {"text": name}
    if not columns:
        c.note(
            "If the records have a column `text` and no `prompt` or `messages`, TRL learned that text "
            "alone: set data.columns.text=text.",
            "dataset_text_field",
        )
    return {}


def _targets(c: Conversion, columns: set[str]) -> None:
    """TRL learns every token of a conversation, and only the completion of a prompt and a completion."""
    has_completion = {"prompt", "completion"} <= columns
    if c.get("assistant_only_loss", bool):
        c.set("data.train_on", "assistant", "assistant_only_loss")
    elif (completion := c.get("completion_only_loss", bool)) is not None:
        c.set("data.train_on", "assistant" if completion else "all", "completion_only_loss")
    else:
        c.set("data.train_on", "assistant" if has_completion else "all", "assistant_only_loss")
        if not columns:
            c.extend("data.ignore_columns", ["completion"])
            c.note(
                "data.train_on=all is what TRL does with messages or text. Of a prompt and a completion it "
                "learns the completion alone, so data.ignore_columns makes hp stop at such records. For "
                "them, take completion out of it, and set data.train_on=assistant."
            )
    if not columns:
        c.note("If the records have images, run hp-vlm-sft in place of hp-text-sft.")
    if c.value("data.train_on") == "assistant" and has_completion:
        c.note("A prompt and a completion that are plain strings get the model's chat template.")
