# Teaches a small chat model, from pairs, which team a customer's message is for.
version: 1
output_dir: runs/dpo
method: dpo

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: '{here}/train.jsonl'       # prompt, chosen, rejected
  eval_source: '{here}/eval.jsonl'   # other sentences than in training
  system: 'Name the team that should read the message: billing, delivery or repairs.'

preference:
  beta: 0.1
  sft_weight: 0.2                    # keeps the chosen answers likely, so that it also writes them

eval:
  metrics: [exact_match]             # scores generated answers against the chosen ones

generation:
  max_new_tokens: 16

training:
  epochs: 1
  global_batch_size: 8               # pairs a step

optimizer:
  lr: 1.0e-4                         # high, for so few steps

lr_scheduler:
  warmup_steps: 2
