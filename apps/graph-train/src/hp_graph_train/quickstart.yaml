# Teaches a small chat model to answer with a sentence's date, as YYYY-MM-DD.
version: 1
output_dir: runs/graph-quickstart

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: '{here}/train.jsonl'
  eval_source: '{here}/eval.jsonl'

graph:
  inductor_mode: default             # off runs the graph uncompiled

training:
  epochs: 1

optimizer:
  lr: 2.0e-4                         # high, for so few steps

lr_scheduler:
  warmup_steps: 2
