# Teaches a small chat model, from rewards alone, to look up a fact that it cannot know and to report it.
version: 1
output_dir: runs/agent
method: grpo

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: '{here}/train.jsonl'
  eval_source: '{here}/eval.jsonl'   # other guests than in training
  tool_format: hermes                # this model's template has no place for tools
  max_seq_len: 512                   # of a whole episode

grpo:
  environment: hp_post_train.examples.rooms:Hotel
  rewards: [hp_post_train.examples.rooms:success, hp_post_train.examples.rooms:looked_up]
  reward_weights: [1, 0.5]
  max_turns: 2

generation:
  max_new_tokens: 40

training:
  train_iters: 20
  global_batch_size: 4               # prompts a step, with 8 episodes each
  eval_steps: 5

optimizer:
  lr: 3.0e-5

lr_scheduler:
  name: constant
