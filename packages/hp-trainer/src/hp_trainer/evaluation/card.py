"""The model card of a run's step, from what the run's folder holds."""

import re
from collections.abc import Mapping

from hp_base import counted, digest
from hp_data import Dataset
from hp_eval import read_lines
from hp_models import CardContent
from hp_monitor import read_metrics
from hp_trainer.config.schema import Config
from hp_trainer.config.sections.evaluation import OF_THE_ENDPOINT
from hp_trainer.folder.files import RunFolder

# A metric of one source, `eval/loss/SOURCE`, is left out, since that names a file.
_SCORE = re.compile(r"eval/((?:reward/)?\w+)")


def note_evaluation(folder: RunFolder, config: Config, dataset: Dataset, first_step: int) -> None:
    """Note what the steps from `first_step` on are scored on, unless the earlier ones were scored alike."""
    how = config.model_dump(
        mode="json",
        include={"eval": True, "generation": True, "training": {"eval_iters"}},
        exclude={"generation": OF_THE_ENDPOINT},
    )
    # Where the scores are measured as earlier releases did, their note must still hold.
    how["eval"] = {k: v for k, v in how["eval"].items() if k != "base_dir" and (v or k != "in_training")}
    now = digest([dataset.eval_corpus.digest(dataset.eval_records), dataset.held_out, how])
    noted = folder.noted("evaluation")
    if not noted or noted["digest"] != now or noted["since"] > first_step:
        folder.note(evaluation={"digest": now, "since": first_step, "held_out": dataset.held_out})


def card_of(folder: RunFolder, config: Config, step: int) -> CardContent:
    """Return a step's card. `config` is the saved one, in which only a model on the Hub has a revision."""
    logged = read_metrics(folder.metrics) if folder.metrics.is_file() else {}
    # A resume may have changed the evaluation data, and earlier releases noted nothing of it.
    noted = folder.noted("evaluation")
    if not noted or step < noted["since"]:
        scored_on = "The run did not note whether its evaluation records were unseen in training."
    elif noted["held_out"]:
        scored_on = "The evaluation records were held out from training."
    else:
        scored_on = "The evaluation records were **not held out**: training saw prompts among them."
    if answers := read_lines(folder.answers(step)):
        scored_on += f" {counted(len(answers), 'generated answer', '[was|were] scored')}."
    if config.checkpoint.export == "best" and noted:
        scored_on += " The run also chose its best step on them."
    method = folder.noted("algorithm") or config.flat().get("method", "SFT")
    return CardContent(
        base=config.model.name_or_path,
        revision=config.model.revision,
        from_scratch=config.model.from_scratch,
        method=f"{method} with LoRA" if config.lora.rank else method,
        step=step,
        settings=config.card_settings(),
        scores=_scores(logged.get(step, {})),
        scores_before=_scores(logged.get(0, {})) if noted and noted["since"] == 0 else {},
        scored_on=scored_on,
    )


def _scores(metrics: Mapping[str, float]) -> dict[str, float]:
    return {found[1]: value for name, value in metrics.items() if (found := _SCORE.fullmatch(name))}
