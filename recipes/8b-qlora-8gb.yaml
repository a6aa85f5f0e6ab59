# An 8B model with QLoRA at 4k tokens, on one GPU of 8 GB. It has not run on one; `plan` checks it:
#   hp-text-sft plan recipes/8b-qlora-8gb.yaml --data chats.jsonl --devices 1 --device-memory 8GB
#   hp-text-sft train recipes/8b-qlora-8gb.yaml --data chats.jsonl
output_dir: runs/8b-qlora
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct
  quantization: nf4  # needs the extra `quantization`
data:
  source: chats.jsonl
  max_seq_len: 4096
training:
  global_batch_size: 16
lora:
  rank: 16
lr_scheduler:
  warmup_ratio: 0.03
