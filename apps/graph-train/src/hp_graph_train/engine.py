"""The Engine that runs each micro-batch through a captured graph."""

import sys
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hp_base import first_line
from hp_data import Batch
from hp_graph import CaptureError, GraphCompiler, PassConfig
from hp_graph_train.cache_key import cache_key
from hp_graph_train.config import GraphConfig
from hp_kernels import has_cpu_layers, use_own_matmul
from hp_mesh import MeshContext
from hp_models import LossNormalizer, LossOutput, ModelInputs, ModelWithLoss, RouterOutputs
from hp_parallel import ParallelConfig, Plan
from hp_profiler import section
from hp_trainer import InputError
from hp_trainer.extending import EagerEngine, EngineOutput


class GraphEngine(EagerEngine):
    """It leaves recomputation, and on several ranks data parallelism, to the passes over the graph.

    One rank keeps eager mode's weights, whose gradients' sums the graph's kernels add to.
    """

    def __init__(
        self,
        model: ModelWithLoss,
        plan: Plan,
        mesh: MeshContext,
        parallel: ParallelConfig,
        config: GraphConfig,
        *,
        stores: bool = False,
    ) -> None:
        graph, self._is_alone = config.graph, mesh.size == 1
        assert parallel.activation_checkpointing != "offload"  # The support table refuses it.
        model.check_kernels(mesh.device, parallel.compute_dtype, mesh=mesh)
        # On a CPU, hp's kernels leave Inductor nothing that would repay its time.
        may_fuse = mesh.traits.is_host and parallel.fuse_on_cpu and graph.inductor_mode != "max-autotune"
        on_kernels = may_fuse and has_cpu_layers()
        passes = PassConfig(
            fsdp_reshard_after_forward=parallel.reshard_after_forward,
            fsdp_bucketing=graph.fsdp_bucketing,
            enable_overlap=graph.enable_overlap,
            ac_mode=parallel.activation_checkpointing,
            inductor_mode="off" if on_kernels else graph.inductor_mode,
            gradient_reduction="sum",
            compute_dtype=parallel.compute_dtype,
            dump_dir=graph.dump_path,
            extra_passes=[use_own_matmul] if mesh.traits.is_host else [],
        )
        self._speaks = mesh.rank == 0 and graph.inductor_mode != "off"

        def make_compiler() -> None:
            key = cache_key(model, config) if stores and on_kernels else None
            self.compiler = GraphCompiler(
                model,
                self._losses,
                passes,
                mesh_context=mesh,
                dynamic=True,
                on_progress=self._say,
                cache_key=key,
            )

        plain = replace(
            parallel, activation_checkpointing="none", compile_blocks=False, fuse_on_cpu=on_kernels
        )
        super().__init__(model, plan, mesh, plain, config, None if self._is_alone else make_compiler)
        if self._is_alone:
            make_compiler()
        # A size of 1 would need a graph of its own.
        self.needs = replace(self.needs, min_length=2 * self._token_parts)

    @property
    def can_be_replayed(self) -> bool:
        return self._is_alone

    def _say(self, text: str) -> None:
        if self._speaks:
            print(f"graph: {text}", file=sys.stderr, flush=True)

    def _micro_batch(
        self, batch: Batch, totals: LossNormalizer | None, index: int, output: EngineOutput
    ) -> None:
        padded = _with_enough_targets(batch, 2 * self._mesh.tp.size)
        super()._micro_batch(padded, totals, index, output)
        output.per_row[index] = output.per_row[index][: len(batch.targets)]

    def _pass(self, inputs: ModelInputs, index: int, output: EngineOutput, *, learns: bool) -> None:
        if self._is_alone and not learns:  # Evaluation is too short to repay a trace.
            return super()._pass(inputs, index, output, learns=False)
        self._current, watcher = inputs, self._model.on_routing
        try:
            with section("forward and backward"):
                total, values = self.compiler.forward_backward(
                    **self._tensors(inputs), watched=watcher is not None, mode=tuple(self._model.mode)
                )
        except CaptureError as error:
            raise InputError(f"{first_line(error)}\nUse hp-text-sft for this model.") from None
        if watcher:
            watcher(inputs, RouterOutputs(chosen=values["chosen"]))
        self._take(LossOutput(total, values["per_row"], values["terms"]), index, output)

    def _tensors(self, inputs: ModelInputs) -> dict[str, Any]:
        """Return all of `inputs` that differs between micro-batches."""
        documents, routed, predicting = inputs.documents, inputs.routed, inputs.documents.predicting
        balanced = self._model.objective.moe_balance_weight
        return {
            "input_ids": inputs.input_ids,
            "positions": inputs.positions,
            # One more range, which is empty, and one more document, which has no weight.
            "ranges": [F.pad(ranges, (0, 0, 0, 1)) for ranges in (documents.whole, documents.chunked)],
            "predicting": None if predicting is None else torch.cat([torch.arange(2), predicting]).unique(),
            "routed": (routed.rows, routed.documents, F.pad(routed.document_weights, (0, 1)))
            if balanced and routed
            else None,
            "rows": [(rows.rows, rows.targets, rows.weights) for rows in inputs.rows],
            "computed": inputs.computed,
            "targets": torch.empty(inputs.target_count, device="meta"),
        }

    def _losses(
        self, model: ModelWithLoss, *, watched: bool, mode: object, **given: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Compute what the graph captures. It is captured anew for each `mode` of the loss."""
        like, chosen, watcher = self._current, dict[str, Tensor](), model.on_routing
        whole, chunked = given["ranges"]
        inputs = replace(
            like,
            input_ids=given["input_ids"],
            positions=given["positions"],
            documents=replace(like.documents, whole=whole, chunked=chunked, predicting=given["predicting"]),
            rows=[type(like.rows[0])(*rows) for rows in given["rows"]],
            computed=given["computed"],
            target_count=given["targets"].shape[0],
        )
        if given["routed"] and like.routed:
            rows, documents, weights = given["routed"]
            inputs = replace(
                inputs, routed=replace(like.routed, rows=rows, documents=documents, document_weights=weights)
            )
        model.on_routing = (lambda _, seen: chosen.update(seen.chosen)) if watched else None
        try:
            losses = model(inputs)
        finally:
            model.on_routing = watcher
        return losses.total, {"per_row": losses.per_row, "terms": losses.terms, "chosen": chosen}


def _with_enough_targets(batch: Batch, count: int) -> Batch:
    """Pad a micro-batch to `count` targets, with targets that have no weight."""
    missing = (0, max(count - len(batch.targets), 0))
    return replace(
        batch,
        loss_positions=F.pad(batch.loss_positions, missing),
        targets=F.pad(batch.targets, missing),
        weights=F.pad(batch.weights, missing),
    )
