"""A Job at work: its weights loaded, its loop run, and run again after a rollback."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

from hp_mesh import Device, MeshContext
from hp_trainer import checkpoints
from hp_trainer.config.reading import to_yaml
from hp_trainer.costs import Costs
from hp_trainer.engine import EngineFactory
from hp_trainer.errors import InputError
from hp_trainer.events import Result
from hp_trainer.feed import Feed
from hp_trainer.fp8 import use_fp8
from hp_trainer.guard import RECORD, Abnormal, Guard, RollBack
from hp_trainer.identity import digest
from hp_trainer.job import Job
from hp_trainer.loop import Loop
from hp_trainer.observer import Observer
from hp_trainer.optimizer import Optimizer
from hp_trainer.proof.integration import Integration
from hp_trainer.reporting import Reporter
from hp_trainer.run_folder import write_atomically
from hp_trainer.saving import Saver
from hp_trainer.stopping import OUT_OF_TIME, Stopper, handling
from hp_trainer.storage import Lock, find_start
from hp_trainer.tracing import Tracing
from hp_trainer.watchdog import Watchdog

History = dict[str, tuple[float, float]]


class Session:
    def __init__(
        self, job: Job, mesh: MeshContext, device: Device, make_engine: EngineFactory, tracing: Tracing
    ) -> None:
        laid, model = job.laid_out, job.stage.model
        self._job, self._mesh, self._device, self._tracing, self._costs = (
            job,
            mesh,
            device,
            tracing,
            Costs(job.stage),
        )
        self._embedding = next(
            name for name, p in model.named_parameters() if p is model.get_input_embeddings().weight
        )
        if job.config.training.low_precision == "fp8":
            use_fp8(job.stage, mesh)
        self._engine = make_engine(job.stage, laid.plan, mesh, laid.parallel, job.config)
        self._optimizer = Optimizer(
            self._engine.weights, laid.groups, job.config.optimizer, mesh, laid.parallel.compute_dtype
        )
        self._load()
        self._watchdog = Watchdog(mesh, job.config.training.timeout_seconds)

    def run(self, lock: Lock, began: float) -> tuple[Result, History]:
        mesh, config = self._mesh, self._job.config
        mesh.on_first_rank(lambda: _begin_folder(self._job, lock))
        integration = Integration(
            self._engine.weights, mesh, self._job.folder.path / "model_integration.json"
        )
        if config.model_integration.mode != "off":
            integration.check_build(self._job.stage, self._optimizer, self._job.inputs)
        evidence = integration if config.model_integration.mode == "runtime" else None
        stopper = Stopper(config.training.max_minutes, began)
        with handling(stopper.on_signal):
            while True:
                try:
                    return self._attempt(stopper, evidence)
                except RollBack as back:
                    offending, evidence = back.offending, None
                except Exception as error:
                    # The others leave soon after they hear of it, so all that takes time comes first.
                    self._tracing.close()
                    if not isinstance(error, Abnormal):
                        self._watchdog.tell_failure()
                    raise
                self._roll_back(offending)

    def _roll_back(self, offending: list[int]) -> None:
        folder, resume = self._job.folder, self._job.config.checkpoint.resume

        def forget() -> None:
            checkpoints.remove(folder, [step for step in folder.steps() if step >= offending[0]])
            folder.note(
                rolled_back_over=[*folder.noted("rolled_back_over"), offending], saved=bool(folder.steps())
            )

        self._mesh.on_first_rank(forget)
        start, damaged = find_start(folder, "auto" if resume == "never" else resume, self._mesh)
        self._mesh.on_first_rank(lambda: folder.set_aside(damaged))
        self._job = self._job.resumed(start)
        self._optimizer.clear()
        self._load()

    def _load(self) -> None:
        job, weights = self._job, self._engine.weights
        saved = weights.shapes if job.start else {}
        job.stage.load(
            job.weights,
            weights.assign,
            seed=job.config.training.seed,
            wanted=lambda n: weights.holds(n) and n not in saved,
        )
        if job.start:
            checkpoints.load(job.start, weights, self._optimizer, self._mesh)
        weights.after_update()

    def _attempt(self, stopper: Stopper, evidence: Integration | None) -> tuple[Result, History]:
        job, mesh, engine, config = self._job, self._mesh, self._engine, self._job.config
        watchdog = self._watchdog
        with ExitStack() as stack:
            reporter = stack.enter_context(closing(Reporter(job, active=mesh.rank == 0)))
            saver = stack.enter_context(
                closing(Saver(job, engine.weights, self._optimizer, mesh, self._device, reporter.notify))
            )
            observer = stack.enter_context(
                closing(Observer(job, self._costs, engine.weights, mesh, reporter))
            )
            guard = Guard(job, self._embedding, engine.weights, observer.state, mesh)
            feed = Feed(job.inputs.dataset, config, engine.needs, job.laid_out.micro_batch_tokens, mesh)
            stack.enter_context(job.stage.register_forward_pre_hook(lambda *_: watchdog.beat()))
            stack.enter_context(watchdog.watching())
            parts = (saver, reporter, observer, guard, stopper, self._tracing, watchdog)
            step, status = Loop(job, mesh, engine, self._optimizer, feed, *parts).run(evidence)
        if mesh.on_first_rank(lambda: owes_export(job, step)):
            saver.export(step)
        if status:
            signal = 0 if status == OUT_OF_TIME else status - 128
            result = Result("interrupted" if signal else "out of time", step, job.folder.path, None, signal)
        else:
            finished = step >= job.schedule.total
            model = job.folder.model if finished and config.checkpoint.export else None
            result = Result("finished" if finished else "stopped", step, job.folder.path, model)
        reporter.notify(result)
        return result, reporter.history


def owes_export(job: Job, step: int) -> bool:
    exported, wanted = job.folder.exported_step(), job.config.checkpoint.export
    return step >= job.schedule.total and (
        exported is None if wanted == "best" else wanted and exported != step
    )


def _begin_folder(job: Job, lock: Lock) -> None:
    folder, dataset = job.folder, job.inputs.dataset
    try:
        lock.take(create=True)
        if max(folder.steps(), default=0) > max([job.progress.step, *job.damaged]):
            raise InputError(
                f"another run has written to {folder.path} meanwhile.\nRun the same command again."
            )
        folder.begin(to_yaml(job.config), job.start)
        folder.set_aside(job.damaged)
        identity = digest(job.record.identity)
        if folder.noted("identity") != identity:
            # Without a checkpoint another run may start here, and owes nothing to the last one.
            for stale in folder.path.glob(f"{Path(RECORD).stem}*.json") if not job.start else ():
                stale.unlink()
            folder.note(identity=identity, rolled_back_over=[])
        if job.config.data.eval_fraction:
            held_out = (
                {"record": r, **vars(dataset.corpus.origin(r))} for r in dataset.eval_records.tolist()
            )
            write_atomically(
                folder.path / "held_out.jsonl", "".join(json.dumps(entry) + "\n" for entry in held_out)
            )
    except OSError as error:
        raise InputError(
            f"{folder.path} cannot be written to ({error.strerror}).\nMake room, or give another --out."
        ) from None
