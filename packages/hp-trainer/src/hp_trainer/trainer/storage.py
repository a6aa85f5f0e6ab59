"""A TrainModule's files: exports, and the checkpoints that stand outside a run's folder."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from hp_base import InputError, TrainingError, note, sync
from hp_data import EncodedRecords, PromptSettings, Sample
from hp_mesh import HostGroup, release_freed_memory
from hp_models import (
    CardContent,
    ModelError,
    OutputFolder,
    PretrainedLoader,
    PromptDefaults,
    TokenizerEdits,
    export_model,
)
from hp_trainer.checkpoint import checksums, tensors
from hp_trainer.checkpoint.identity import differences, identify_model, identify_weights
from hp_trainer.checkpoint.state import Checkpoint, Progress, RunRecord, refuse_newer_format
from hp_trainer.trainer.exporting import exporting_alone, listed_inside, tell_of_system_prompt
from hp_trainer.trainer.model.builder import DTYPES
from hp_trainer.trainer.module import TrainModule
from hp_trainer.trainer.setup import Setup

# What gives a checkpoint's tensors their meaning. The Trainer's other keys may differ from the saving one's.
_MUST_MATCH = (
    "weights",
    "model_config",
    "lora.rank",
    *(f"model.{key}" for key in ("from_scratch", "new_tokens", "eos_token", "quantization")),
)


@dataclass(frozen=True)
class EncodedSample(Sample):
    """A sample from `Trainer.encode`, with what its records teach an export once it is trained on."""

    encoded: EncodedRecords | None = field(default=None, compare=False, repr=False)


class Storage:
    """Every rank makes each call, and all of them raise if one fails."""

    def __init__(self, module: TrainModule, setup: Setup) -> None:
        self._module, self._preprocessor, self._loader = module, setup.preprocessor, setup.loader
        self._config, self._has_told = module.spec.config, False
        self._own_cards = set[Path]()  # the folders whose README.md the user has been told of
        # A run knows its edits from its data set. A Trainer alone gathers them from what it learns.
        self._of_the_run, self._end_of_turn = setup.edits, setup.profile.edits.end_tokens
        self.end_tokens = set(setup.edits.end_tokens if setup.edits else ())  # which generation stops on
        self._prompts, self._learned_tokens = PromptSettings(), set[int]()
        self._counted = WeakValueDictionary[int, EncodedRecords]()
        self._loaded = PromptDefaults()  # those of a checkpoint, whose records are not known
        timeout = self._config.training.timeout_seconds
        self.ranks = setup.supervisor.ranks if setup.supervisor else HostGroup(module.mesh, timeout)

    def note_learned(self, samples: Sequence[Sample]) -> None:
        """Note what these samples teach that an export's tokenizer must know."""
        for sample in () if self._of_the_run else samples:
            self._learned_tokens.update(sample.input_ids[sample.weights > 0].tolist())
            encoded = sample.encoded if isinstance(sample, EncodedSample) else None
            if encoded and id(encoded) not in self._counted:
                self._counted[id(encoded)] = encoded
                self.end_tokens.update(encoded.end_tokens)
                self._prompts.add(encoded.prompt_settings)
        self.end_tokens.update(self._learned_tokens.intersection(self._end_of_turn))

    def write_model(
        self,
        to: Path,
        open_folder: Callable[[Path], OutputFolder],
        card: Callable[[], CardContent],
        beside: Path | None = None,
    ) -> None:
        """Write the model to `to`, in place of an earlier export.

        An adapter and MTP modules also get folders in `beside`, or in `to`. Only rank 0 calls `card`.
        """
        module, ranks, dtype = self._module, self.ranks, self._config.checkpoint.export_dtype

        def read(name: str) -> torch.Tensor:
            return module.parameters.gather(ranks.broadcast(name))

        def write() -> None:
            try:
                edits = self._edits()
                export_model(
                    self._loader,
                    module.parameters.shapes,
                    read,
                    to,
                    edits=edits,
                    card=card(),
                    dtype=DTYPES[dtype] if dtype else None,
                    adapter=module.model.adapter,
                    beside=beside,
                    dithered=module.masters.dithered,
                    open_folder=open_folder,
                )
            except ModelError as error:
                raise TrainingError(f"{to} cannot be written: {error}") from None
            except OSError as error:
                raise TrainingError(f"{to} cannot be written: {error}\nMake room, and try again.") from None
            finally:
                ranks.broadcast(None)
            if edits.system_prompt and not self._has_told:
                self._has_told = True
                tell_of_system_prompt(to)
            if to not in self._own_cards and open_folder(to).holds_anothers("README.md"):
                self._own_cards.add(to)
                note(f"your {to / 'README.md'} stays, so it does not have this export's settings and scores")

        release_freed_memory()  # The source's files are mapped beside the heap.
        # The other ranks wait for each name in the host group, whose timeout outlasts a slow disk.
        while ranks.rank and (name := ranks.broadcast()):
            module.parameters.gather(name, keep=False)
        ranks.on_first_rank(write)

    def export(self, folder: Path) -> None:
        source = self._preprocessor.source
        read = [source.folder, *(source.continued.files if source.continued else ())]
        if any(path.resolve().is_relative_to(folder) for path in read):
            raise InputError(
                f"{folder} holds the model that this Trainer reads from.\nExport to another folder."
            )
        with ExitStack() as held:
            self.ranks.on_first_rank(lambda: held.enter_context(exporting_alone(folder)))
            self.ranks.on_first_rank(lambda: listed_inside(folder).check(model_files(self._loader)))
            self.write_model(folder, listed_inside, self._card)

    def _card(self) -> CardContent:
        """Return a Trainer's card. Its caller chooses the loss, the batches and the length."""
        config = self._config
        return CardContent(
            *self._preprocessor.source.asked_for,
            from_scratch=config.model.from_scratch,
            method="a custom loop with LoRA" if config.lora.rank else "a custom loop",
            step=self._module.counters.steps,
            settings=config.card_settings(("model.", "optimizer.", "lora.")),
        )

    def save(self, folder: Path) -> None:
        module, source, output = self._module, self._preprocessor.source, listed_inside(folder)

        def begin() -> Path:
            output.check(["state.json", ".metadata", checksums.FILE])
            try:
                return output.begin()
            except OSError as error:
                raise TrainingError(f"{folder} cannot be written ({error}).\nGive another folder.") from None

        def publish() -> None:
            output.commit()
            sync(folder)
            sync(folder.parent)

        record = RunRecord(
            identity=self._identity,
            today=self._preprocessor.settings.today.isoformat(),
            model=source.asked_for[0],
            revision=source.asked_for[1],
            pinned_sources={},
            tokenizer_edits=asdict(self._edits()),
            untrained_tokens=list(module.spec.builder.token_rows),
        )
        progress, trained = Progress(step=module.counters.steps), list(module.parameters.shapes)
        checkpoint = Checkpoint(
            folder,
            record,
            progress,
            trained,
            module.counters,
            standalone=True,
            dithered=module.masters.dithered,
        )
        shards = tensors.owned_shards(module.parameters, module.optimizer)
        draft = self.ranks.on_each_rank(lambda: folder if self.ranks.rank else begin())[0]
        tensors.save(checkpoint, shards, self.ranks, draft, publish, output.discard)

    def load(self, folder: Path) -> None:
        self.ranks.on_first_rank(listed_inside(folder).recover)
        checkpoint = self.ranks.on_each_rank(lambda: _read(folder))[0]
        checksums.require_sound(folder, self._module.mesh)
        before = _meaning(checkpoint.record.identity, checkpoint.record.untrained_tokens)
        changes = differences(before, _meaning(self._identity, self._module.spec.builder.token_rows))
        if only_one := set(checkpoint.trained) ^ set(self._module.parameters.shapes):
            changes.append(f"  {min(only_one)} is trained in only one of them")
        if changes:
            lines = [f"{folder} was saved from another model than this Trainer's:", *changes]
            raise InputError("\n".join([*lines, "Make the Trainer with the config that saved it."]))
        self._module.restore(checkpoint)
        saved, tokenizer = TokenizerEdits(**checkpoint.record.tokenizer_edits), self._preprocessor.tokenizer
        self.end_tokens.update(saved.end_tokens)
        self._loaded = PromptDefaults(saved.system_prompt, saved.template_kwargs)
        self._learned_tokens.update(map(tokenizer.get_added_vocab().__getitem__, saved.printed_tokens))

    def _edits(self) -> TokenizerEdits:
        if edits := self._of_the_run:
            return replace(edits, end_tokens=sorted(self.end_tokens))
        system = self._prompts.system_prompt(self._preprocessor.settings.system)
        usual = PromptDefaults(system, self._prompts.template_kwargs).over(self._loaded)
        return self._preprocessor.edits(self.end_tokens, usual.system, usual.variables, self._learned_tokens)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        config, source = self._config, self._preprocessor.source
        precision = next(name for name, dtype in DTYPES.items() if dtype == self._module.spec.builder.dtype)
        weights = self.ranks.on_each_rank(lambda: {} if self.ranks.rank else identify_weights(config, source))
        return identify_model(config, source, precision) | weights[0]


def model_files(loader: PretrainedLoader) -> list[str]:
    """Return the names that an export is known to have before it is made."""
    source = loader.source
    return [
        "model.safetensors",
        *(file.relative_to(source.folder).as_posix() for file in source.served_files()),
    ]


def _read(folder: Path) -> Checkpoint:
    if not (folder / "state.json").is_file():
        raise InputError(
            f"{folder} is no checkpoint.\nGive a folder from Trainer.save, or one in a run's checkpoints/."
        )
    refuse_newer_format(folder)
    return Checkpoint.read(folder)


def _meaning(identity: Mapping[str, Any], token_rows: Collection[int]) -> dict[str, Any]:
    found = {key: identity[key] for key in _MUST_MATCH if key in identity}
    if identity["model.from_scratch"]:
        found["training.seed"] = identity["training.seed"]
    if rank := identity.get("lora.rank"):
        found |= {
            "lora.alpha": identity["lora.alpha"] or 2 * rank,
            "lora.use_rslora": identity["lora.use_rslora"],
            "the tokens that LoRA trains": list(token_rows),
        }
    return found
