# DPO on all weights of an 8B model, on 8 GPUs of 80 GB. It has not run on them; `plan` checks it:
#   hp-post-train plan recipes/8b-dpo-one-node.yaml --data pairs.jsonl --devices 8 --device-memory 80GB
#   hp-post-train train recipes/8b-dpo-one-node.yaml --data pairs.jsonl --nproc 8
output_dir: runs/8b-dpo
method: dpo
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct
data:
  source: pairs.jsonl
  max_seq_len: 4096
preference:
  beta: 0.1
training:
  global_batch_size: 64  # pairs
optimizer:
  lr: 5e-7
lr_scheduler:
  warmup_ratio: 0.1
fsdp_config:
  dp_shard_size: 8
