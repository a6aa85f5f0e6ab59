# A 7B vision-language model, its tower frozen, on 8 GPUs of 80 GB. It has not run on them; `plan` checks it:
#   hp-vlm-sft plan recipes/7b-vlm-one-node.yaml --data pictures.jsonl --devices 8 --device-memory 80GB
#   hp-vlm-sft train recipes/7b-vlm-one-node.yaml --data pictures.jsonl --nproc 8
output_dir: runs/7b-vlm
model:
  name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
data:
  source: pictures.jsonl
  max_seq_len: 4096
  max_image_tokens: 1024
training:
  global_batch_size: 64
optimizer:
  lr: 1e-5
lr_scheduler:
  warmup_ratio: 0.03
fsdp_config:
  dp_shard_size: 8
