# All weights of a 70B model at 8k tokens, on 64 GPUs of 80 GB. It has not run on them; `plan` checks it:
#   hp-text-sft plan recipes/70b-full-eight-nodes.yaml --data chats.jsonl --devices 64 --device-memory 80GB
# docs/clusters.md shows how to start `train` on several nodes.
output_dir: runs/70b-full
model:
  name_or_path: meta-llama/Llama-3.3-70B-Instruct
  activation_checkpointing: full
data:
  source: chats.jsonl
  max_seq_len: 8192
training:
  global_batch_size: 256
optimizer:
  lr: 5e-6
lr_scheduler:
  warmup_ratio: 0.03
fsdp_config:
  dp_shard_size: 64
