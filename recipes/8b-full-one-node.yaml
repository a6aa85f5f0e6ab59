# All weights of an 8B model at 8k tokens, on 8 GPUs of 80 GB. It has not run on them; `plan` checks it:
#   hp-text-sft plan recipes/8b-full-one-node.yaml --data chats.jsonl --devices 8 --device-memory 80GB
#   hp-text-sft train recipes/8b-full-one-node.yaml --data chats.jsonl --nproc 8
output_dir: runs/8b-full
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct
data:
  source: chats.jsonl
  max_seq_len: 8192
training:
  global_batch_size: 128
optimizer:
  lr: 1e-5
lr_scheduler:
  warmup_ratio: 0.03
fsdp_config:
  dp_shard_size: 8
