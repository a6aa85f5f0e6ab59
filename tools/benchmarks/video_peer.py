"""A plain transformers loop on videos, which TRL does not take: video_peer.py MODEL DATA PRECISION BATCH OUT.

DATA holds hp's tokens with their labels, and each record's `video`. It writes OUT/run.json.
"""

import json
import sys
from pathlib import Path

from trl_peer import CLIP, LR, Clock, step_tokens


def main(name: str, data: str, precision: str, batch: int, out: str) -> None:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.video_utils import load_video

    model = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    model.get_encoder("image").requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0, fused=True)
    processor, rows = AutoProcessor.from_pretrained(name).video_processor, json.loads(Path(data).read_text())
    clock, losses = Clock(), []
    for step in (rows[at : at + batch] for at in range(0, len(rows), batch)):
        targets, total = sum(label != -100 for row in step for label in row["labels"]), 0.0
        for row in step:
            frames, _ = load_video(row["video"], backend="pyav")
            pixels = processor([frames], do_sample_frames=False, return_tensors="pt")
            tokens = {key: torch.tensor([row[key]]) for key in ("input_ids", "labels")}
            with torch.autocast("cpu", enabled=precision == "bf16"):
                loss = model(**tokens, **pixels, use_cache=False, num_items_in_batch=targets).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
        clock.step_ended()
    clock.write_run(out, losses, step_tokens(rows, batch))


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), sys.argv[5])
