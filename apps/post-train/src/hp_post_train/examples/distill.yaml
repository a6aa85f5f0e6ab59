# Teaches a small chat model the next-token probabilities of a larger one of its family.
version: 1
output_dir: runs/distill
method: distill

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  beta: 0                            # the forward KL, so eval loss is the held-out KL from the teacher

data:
  source: '{here}/train.jsonl'       # the answers only say where the two models are compared
  eval_source: '{here}/eval.jsonl'

training:
  epochs: 1
  global_batch_size: 8               # records a step

optimizer:
  lr: 1.0e-4                         # high, for so few steps

lr_scheduler:
  warmup_steps: 2
