# Teaches a small vision-language model, from a reward alone, to answer with a shape's color and nothing else.
version: 1
output_dir: runs/vision-grpo
method: grpo

model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct   # its vision tower stays frozen

data:
  source: '{here}/train.jsonl'       # every record asks the same, so only its image tells the answer
  eval_source: '{here}/eval.jsonl'   # with colors that training never sees
  max_image_tokens: 64               # one tile, where the model's own setting makes 17

grpo:
  rewards: [hp_post_train.examples.colors:color_alone]
  group_size: 8                      # completions of each prompt

generation:
  max_new_tokens: 10

training:
  train_iters: 8
  global_batch_size: 2               # prompts a step
  eval_steps: 8

optimizer:
  lr: 2.0e-5                         # high, for so few steps

lr_scheduler:
  name: constant
