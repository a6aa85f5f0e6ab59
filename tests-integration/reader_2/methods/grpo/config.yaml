version: 1
output_dir: grpo
model:
  name_or_path: base
  revision: null
  trust_remote_code: false
  from_scratch: false
  chat_template: null
  chat_template_kwargs: {}
  new_tokens: []
  eos_token: null
  freeze: null
  quantization: auto
  activation_checkpointing: auto
  mlp_chunk_tokens: auto
  mtp_depth: 0
data:
  source: pairs.jsonl
  eval_source: null
  eval_fraction: 0.0
  encoding: null
  sheet: null
  text_unit: null
  max_records: null
  columns:
    system: null
    user: prompt
    assistant: chosen
    reasoning: null
    chosen: null
    rejected: null
    label: null
    messages: null
    tools: null
    text: null
    images: null
    videos: null
  ignore_columns:
  - rejected
  system: null
  max_seq_len: null
  too_long: auto
  on_error: error
  train_on: assistant
  tool_format: template
  shuffle: true
  packing: true
  share_prefixes: auto
  media_root: null
  processor: {}
  max_image_tokens: null
  video_frames: null
  fetch_urls: false
training:
  train_iters: 4
  train_samples: null
  epochs: null
  lr_scheduler_iters: null
  stop_at_step: 2
  max_minutes: null
  global_batch_size: 3
  micro_batch_tokens: auto
  micro_batch_size: null
  max_grad_norm: 1.0
  loss_aggregation: token_weighted
  precision: fp32
  master_weights: fp32
  low_precision: 'off'
  device: auto
  backend: null
  init_device: meta
  seed: 42
  enable_full_determinism: false
  eval_steps: 0
  eval_epochs: 1
  eval_iters: null
  early_stopping_patience: null
  logging_steps: 1
  gc_steps: 0
  empty_cache_steps: 0
  empty_cache_before_backward: false
  timeout_seconds: 1800.0
  callbacks: []
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.01
  weight_decay: 0.0
  groups: []
lr_scheduler:
  name: cosine
  warmup_steps: 0
  warmup_ratio: 0.0
  min_lr: 0.0
  decay_ratio: 0.1
loss:
  mtp_weight: 0.3
  moe_balance_weight: 0.0
  label_smoothing: 0.0
  z_loss: 0.0
lora:
  rank: 0
  alpha: null
  dropout: 0.0
  targets: null
  also_train: []
  experts: false
  use_rslora: false
accelerator:
  tp_size: 1
  cp_size: 1
  pp_size: 1
  ep_size: 1
  sequence_parallel: false
  loss_parallel: true
  pp_schedule: 1f1b
  plan_overrides: {}
fsdp_config:
  dp_shard_size: null
  edp_shard_size: null
  reshard_after_forward: auto
  reduce_once: auto
  cpu_offload: false
checkpoint:
  every_steps: 0
  every_minutes: 30.0
  keep: 2
  async_save: true
  resume: auto
  allow_changed_data: false
  export: true
  best_metric: eval/reward
  export_every_epochs: 0
  export_dtype: null
eval:
  metrics: []
  max_records: null
generation:
  max_new_tokens: 6
  temperature: null
  top_p: 1.0
  batch_size: 128
  cache_gb: auto
metrics:
  tensorboard: false
  iceberg: null
  log_style: auto
  peak_tflops: null
monitor:
  monitor_on: false
  dump_path: null
  step_interval: 1
  target:
  - .*
  invert: false
  local_loss_format:
  - tensorboard
  device_local_loss_format:
  - tensorboard
  local_norm_format:
  - tensorboard
  device_local_norm_format:
  - tensorboard
  check_for_nan_in_loss_and_grad: false
  embedding_local_norm_threshold: null
  global_norm_spike_threshold: null
  global_norm_spike_count_threshold: 1
  abnormal_record_path: null
  on_abnormal: stop
  max_tries: 5
  eval_answers: 0
wandb:
  enabled: false
  project: null
  entity: null
profiler:
  enable: false
  start_step: 1
  stop_step: 10
  warmup_steps: 1
  memory: false
  rank_ids: null
  output_path: null
  with_stack: false
  level: 0
  data_simplification: true
  analysis:
    enable: true
    async_mode: false
memory:
  enable: false
  start_step: 1
  end_step: 2
  save_path: null
  dump_ranks:
  - 0
  stacks: python
  mem_info: false
debug:
  check_dataset: null
  check_nan_inf: false
  check_fsdp_runtime: false
model_integration:
  mode: 'off'
method: grpo
preference:
  beta: null
  label_smoothing: 0.0
  margin: 0.5
  sft_weight: 0.0
  reference: null
  good_weight: 1.0
  bad_weight: 1.0
distill:
  teacher: null
  teacher_quantization: auto
  beta: 0.0
  temperature: 1.0
  on_policy: false
  sft_weight: 0.0
grpo:
  rewards:
  - reward.py:parity
  reward_weights: null
  group_size: 4
  beta: 0.1
  epsilon: null
  epsilon_high: null
  loss: dapo
  updates_per_step: 1
  mask_truncated: false
