# Teaches a small chat model to answer a coffee order with a JSON ticket.
version: 1
output_dir: runs/quickstart

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: '{here}/train.jsonl'
  eval_source: '{here}/eval.jsonl'   # other customers than in training

eval:
  metrics: [json_match, json_fields] # scores generated answers, before and after

generation:
  max_new_tokens: 48

training:
  epochs: 1
  global_batch_size: 8               # records a step

optimizer:
  lr: 2.0e-4                         # high, for so few steps

lr_scheduler:
  name: cosine
  warmup_steps: 2
