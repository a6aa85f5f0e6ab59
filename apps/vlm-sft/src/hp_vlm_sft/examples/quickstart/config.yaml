# Teaches a small vision-language model to label a drawn shape in JSON.
version: 1
output_dir: runs/vlm-quickstart

model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct   # its vision tower stays frozen

data:
  source: '{here}/train.jsonl'       # its images lie beside it
  eval_source: '{here}/eval.jsonl'
  max_image_tokens: 64               # one tile, where the model's own setting makes 17

training:
  epochs: 1
  global_batch_size: 4               # records a step

optimizer:
  lr: 2.0e-4                         # high, for so few steps

lr_scheduler:
  warmup_steps: 1
