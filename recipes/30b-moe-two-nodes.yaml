# All weights of a 30B mixture of experts, on 16 GPUs of 80 GB. It has not run on them; `plan` checks it:
#   hp-text-sft plan recipes/30b-moe-two-nodes.yaml --data chats.jsonl --devices 16 --device-memory 80GB
# docs/clusters.md shows how to start `train` on several nodes.
output_dir: runs/30b-moe
model:
  name_or_path: Qwen/Qwen3-30B-A3B-Instruct-2507
  activation_checkpointing: full
data:
  source: chats.jsonl
  max_seq_len: 8192
training:
  global_batch_size: 128
optimizer:
  lr: 1e-5
lr_scheduler:
  warmup_ratio: 0.03
loss:
  moe_balance_weight: 0.001
accelerator:
  ep_size: 8  # tokens travel to their experts inside a node
fsdp_config:
  dp_shard_size: 16
