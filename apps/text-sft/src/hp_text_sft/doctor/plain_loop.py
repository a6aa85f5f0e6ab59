"""The plain training loop that hp's speed is compared with, by `doctor` and by the GPU benchmarks."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from hp_mesh import traits_of

Record = Mapping[str, Sequence[int]]  # `input_ids` and `labels`


def train_plainly(
    model: nn.Module, records: Sequence[Record], *, batch: int, lr: float, dtype: torch.dtype
) -> Iterator[float]:
    """Yield each step's loss. A record at a time needs no padding, and lets SDPA take its flash kernel."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = trained[0].device
    optimizer = torch.optim.AdamW(trained, lr, weight_decay=0, fused=traits_of(device).fused_optimizer)
    scaler = torch.GradScaler(device.type, 1024, enabled=dtype == torch.float16)
    for at in range(0, len(records), batch):
        step, total = records[at : at + batch], torch.zeros((), device=device)
        targets = sum(label >= 0 for record in step for label in record["labels"])
        for record in step:
            inputs = {key: torch.tensor([ids]).to(device, non_blocking=True) for key, ids in record.items()}
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(**inputs, num_items_in_batch=targets).loss
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield total.item()
