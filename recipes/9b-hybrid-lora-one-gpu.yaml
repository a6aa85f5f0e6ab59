# Qwen3.5, most of whose layers are linear attention, on one GPU of 48 GB. It has not run on one; `plan` checks it:
#   hp-text-sft plan recipes/9b-hybrid-lora-one-gpu.yaml --data chats.jsonl --devices 1 --device-memory 48GB
#   hp-text-sft train recipes/9b-hybrid-lora-one-gpu.yaml --data chats.jsonl
# Install the extra `hybrid` for the fast kernels.
output_dir: runs/9b-hybrid
model:
  name_or_path: Qwen/Qwen3.5-9B
data:
  source: chats.jsonl
  max_seq_len: 8192
training:
  global_batch_size: 16
lora:
  rank: 16
lr_scheduler:
  warmup_ratio: 0.03
