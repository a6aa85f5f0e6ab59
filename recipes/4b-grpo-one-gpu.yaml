# GRPO on a 4B model with LoRA, on one GPU of 24 GB. It has not run on one; `plan` checks it:
#   hp-post-train plan recipes/4b-grpo-one-gpu.yaml --data questions.jsonl --devices 1 --device-memory 24GB
#   hp-post-train train recipes/4b-grpo-one-gpu.yaml --data questions.jsonl
output_dir: runs/4b-grpo
model:
  name_or_path: Qwen/Qwen3-4B-Instruct-2507
data:
  source: questions.jsonl  # `question`, and an `answer` that ends on a number
  max_seq_len: 1024  # of the prompt
grpo:
  rewards: [number_match]
  group_size: 8
generation:
  max_new_tokens: 1024
training:
  global_batch_size: 8  # prompts
lora:
  rank: 16
lr_scheduler:
  name: constant
