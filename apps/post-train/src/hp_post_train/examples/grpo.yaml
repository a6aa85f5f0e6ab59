# Teaches a small chat model, from a reward alone, to answer with the right name and nothing else.
version: 1
output_dir: runs/grpo
method: grpo

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: '{here}/train.jsonl'       # the answer is only shown to the reward
  eval_source: '{here}/eval.jsonl'   # other names than in training

grpo:
  rewards: [hp_post_train.examples.orders:name_alone]
  group_size: 8                      # completions of each prompt

eval:
  metrics: [exact_match]

generation:
  max_new_tokens: 12

training:
  train_iters: 20
  global_batch_size: 4               # prompts a step
  eval_steps: 5

optimizer:
  lr: 3.0e-5                         # high, for so few steps

lr_scheduler:
  name: constant
