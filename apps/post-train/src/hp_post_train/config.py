"""This app's keys, and how they choose a method. The string under a key is its entry in the manual."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hp_trainer import AppSection, Config, InputError, Needs, OtherModel

Name = Annotated[str, Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]

# Which of this app's keys each method reads. Setting another is an error.
_KEYS = {
    "dpo": ("preference.beta", "preference.reference", "preference.sft_weight", "preference.label_smoothing"),
    "ipo": ("preference.beta", "preference.reference", "preference.sft_weight"),
    "simpo": ("preference.beta", "preference.sft_weight", "preference.margin"),
    "orpo": ("preference.beta", "preference.sft_weight"),
    "kto": ("preference.beta", "preference.reference", "preference.good_weight", "preference.bad_weight"),
    "distill": ("distill.",),
}
_ONLY_FOR_SFT = ("loss.", "model.mtp_depth")


class Preference(AppSection):
    """The keys of DPO, IPO, SimPO, ORPO and KTO."""

    beta: Positive | None = None
    """The scale of the rewards; in ORPO, the weight of the odds ratio. Unset, 0.1, and 2 for SimPO."""
    label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """For DPO, the share of pairs that are taken to be the wrong way round."""
    margin: Weight = 0.5
    """For SimPO, by how much the chosen answer's reward is to win."""
    sft_weight: Weight = 0.0
    """For pairs, adds this multiple of the chosen answer's mean cross-entropy."""
    reference: Name | None = None
    """Another model or adapter with the same tokenizer. Unset, the weights that the run began with."""
    good_weight: Weight = 1.0
    """For KTO, the weight of a good answer's loss."""
    bad_weight: Weight = 1.0
    """For KTO, the weight of a bad answer's loss."""


class Distill(AppSection):
    """The keys of distillation."""

    teacher: Name | None = None
    """A model or an adapter with the same tokenizer, on the Hub or in a folder."""
    teacher_quantization: Literal["auto", "none", "nf4"] = "auto"
    """How its weights are held. `auto` is as in the files."""
    beta: Annotated[float, Field(ge=0, le=1)] = 0.0
    """0 is the forward KL, 1 the reverse KL, and between them a generalized Jensen-Shannon divergence."""
    temperature: Positive = 1.0
    """Of both distributions."""
    on_policy: bool = False
    """Learn on the student's own answers, which are sampled as the `generation` section says."""
    sft_weight: Weight = 0.0
    """Adds this multiple of the cross-entropy on the records' answers."""


class PostTrainConfig(Config):
    """hp's config with this app's keys."""

    method: Literal["auto", "dpo", "ipo", "simpo", "orpo", "kto", "distill"] = "auto"
    """`auto` goes by the keys that are set, and then takes DPO for pairs and KTO for labels."""
    preference: Preference = Preference()
    distill: Distill = Distill()

    @property
    def beta(self) -> float:
        """The value of `preference.beta`, with its default."""
        return self.preference.beta or (2.0 if self.method == "simpo" else 0.1)

    @property
    def needs(self) -> Needs:
        distill, other = self.distill, self.preference.reference
        if distill.teacher:
            teacher = OtherModel("distill.teacher", distill.teacher, distill.teacher_quantization)
            return Needs(teacher=teacher, sampling="distill.on_policy" if distill.on_policy else None)
        reference = (
            OtherModel("preference.reference", other) if other else self.method not in ("simpo", "orpo")
        )
        if self.method == "kto":
            return Needs(learn_from="labels", reference=reference)
        return Needs(learn_from="pairs", group_size=2, reference=reference)

    @property
    def defaults(self) -> dict[str, Any]:
        found = super().defaults | {"checkpoint.best_metric": "eval/total_loss"}
        return found if self.distill.teacher else found | {"optimizer.lr": 1e-5 if self.lora.rank else 1e-6}

    def choose(self, preference_kind: Callable[[], str | None]) -> tuple[dict[str, Any], list[str]]:
        keys, lines = dict[str, Any](), []
        if self.method == "auto":
            keys["method"], why = self._suitable_method(preference_kind)
            lines.append(f"method: {keys['method']}, since {why}")
        if not self.distill.teacher:
            # A mask would make the model differ from itself as its own reference.
            keys["lora.dropout"] = 0.0
            lines += ["lora.dropout is turned off, as all dropout is here"] if self.lora.dropout else []
        return keys, lines

    def _suitable_method(self, preference_kind: Callable[[], str | None]) -> tuple[str, str]:
        for key in self._changed_keys():
            if len(readers := _readers(key)) == 1:
                return readers[0], f"{key} is set"
        if (kind := preference_kind()) is None:
            raise InputError(
                "method=auto found no pairs and no labels in data.source, and no teacher.\n"
                "Name a pair's columns in data.columns.user, data.columns.chosen and data.columns.rejected, "
                "or a label's in data.columns.label. To distil, set distill.teacher. To fine-tune on the "
                "answers, use hp-text-sft."
            )
        return ("dpo", "the data holds pairs") if kind == "pairs" else ("kto", "the answers have labels")

    def _changed_keys(self) -> list[str]:
        """Return the keys of this app's sections that do not have their defaults."""
        sections = self.model_dump(include={"distill", "preference"}, exclude_defaults=True)
        return [f"{name}.{key}" for name in sorted(sections) for key in sections[name]]

    @model_validator(mode="after")
    def _method_reads_its_keys(self) -> Self:
        changed = self._changed_keys()
        if not self.distill.teacher and (self.method == "distill" or any("distill." in k for k in changed)):
            raise ValueError("distill.teacher is missing.\nName a model with the same tokenizer.")
        for key in changed if self.method != "auto" else ():
            if self.method not in (readers := _readers(key)):
                raise ValueError(
                    f"{key} is for {', '.join(readers)}, and the method is {self.method}.\n"
                    "Remove it, or change the method."
                )
        plain = self.model_dump(include={"loss", "model"}, exclude_defaults=True)
        for key in (f"{name}.{key}" for name, section in plain.items() for key in section):
            if key.startswith(_ONLY_FOR_SFT):
                raise ValueError(f"{key} belongs to the loss of fine-tuning.\nRemove it, or use hp-text-sft.")
        return self


def _readers(key: str) -> list[str]:
    return [method for method, keys in _KEYS.items() if key.startswith(keys)]
