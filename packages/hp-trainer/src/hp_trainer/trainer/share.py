"""A step of which each data-parallel rank has read only its own samples."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from hp_data import MediaReader, pack
from hp_mesh import Axis, MeshContext, to_device
from hp_models import LossNormalizer
from hp_trainer.trainer.batch import GlobalBatch


@dataclass(frozen=True, eq=False)
class BatchShare(GlobalBatch):
    """Its samples are this rank's alone, so it serves only the cross-entropy.

    Its totals and its number of micro-batches are the whole step's once it is `joined`.
    """

    others: tuple[int, int] = (0, 0)  # the other ranks' tokens and targets

    @classmethod
    def of(cls, own: GlobalBatch, sources: int) -> "BatchShare":
        """Return the share whose samples were packed as `own`, in a run with so many sources."""
        weights = F.pad(own.source_weights, (0, sources - len(own.source_weights)))
        return cls(own.samples, own.micro_batches, weights, own.normalizer, own.packing)

    @property
    def tokens(self) -> int:
        return super().tokens + self.others[0]

    @property
    def targets(self) -> int:
        return super().targets + self.others[1]

    def joined(self, mesh: MeshContext, media: MediaReader | None) -> "BatchShare":
        """Exchange the totals with the other ranks, in one collective and one read. Every rank calls this."""
        # A depth's scale is one over a sum.
        depths = [1 / scale if scale else 0 for scale in self.normalizer.mtp_scales]
        sizes = [len(self.micro_batches), len(self), self.tokens, self.targets]
        table = _of_each_rank(np.array([*sizes, *depths, *self.source_weights.tolist()], np.float64), mesh)
        totals, depths_end = table.sum(0), len(sizes) + len(depths)
        _, documents, tokens, targets = map(int, totals[: len(sizes)])
        scales = [1 / total if total else 0.0 for total in totals[len(sizes) : depths_end].tolist()]
        weights, batches = totals[depths_end:], self.micro_batches
        count = int(table[:, 0].max()) if self.packing.equal_counts else len(batches)
        if count > len(batches) and self.packing.equal_lengths:
            # A pipeline pads all of them to the longest, so it spreads the samples out.
            packing = replace(self.packing, min_count=count, idle_batches=0)
            batches = GlobalBatch.pack(self.samples, packing, Axis(), media=media).micro_batches
        elif count > len(batches):
            batches = batches + pack([], replace(self.packing, min_count=count - len(batches)))
        return replace(
            self,
            micro_batches=batches,
            source_weights=torch.from_numpy(weights),
            normalizer=LossNormalizer(float(weights.sum()), documents, scales),
            others=(tokens - self.tokens, targets - self.targets),
        )


def _of_each_rank(own: np.ndarray, mesh: MeshContext) -> np.ndarray:
    """Return each data-parallel rank's fp64 values. They travel as integers, since an NPU has no fp64."""
    table = np.zeros((mesh.dp.size, len(own)))
    table[mesh.dp.rank] = own
    bits = to_device(torch.from_numpy(table.view(np.int32)), mesh.device)
    dist.all_reduce(bits, group=mesh.dp.group)
    return bits.cpu().numpy().view(np.float64)
