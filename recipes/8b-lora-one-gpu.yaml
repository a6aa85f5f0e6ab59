# An 8B model with LoRA at 4k tokens, on one GPU of 24 GB. It has not run on one; `plan` checks it:
#   hp-text-sft plan recipes/8b-lora-one-gpu.yaml --data chats.jsonl --devices 1 --device-memory 24GB
#   hp-text-sft train recipes/8b-lora-one-gpu.yaml --data chats.jsonl
output_dir: runs/8b-lora
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct
  activation_checkpointing: full
data:
  source: chats.jsonl
  max_seq_len: 4096
training:
  global_batch_size: 16
  micro_batch_tokens: 4096
lora:
  rank: 16
optimizer:
  lr: 2e-4
lr_scheduler:
  warmup_ratio: 0.03
