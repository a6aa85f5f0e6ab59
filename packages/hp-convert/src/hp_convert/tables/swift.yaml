# The arguments of ms-swift 4's commands sft, pt and rlhf. table.py describes the format.
name: ms-swift
spellings:
  val_size: split_dataset_ratio
  loraplus_lr_ratio: lorap_lr_ratio
  lora_target_parameters: target_parameters

defaults:
  all:
    output_dir: output
    lora_rank: 8
    lora_alpha: 32
    lora_dropout: 0.05
    per_device_train_batch_size: 1
    num_train_epochs: 3
    lr_scheduler_type: cosine
    weight_decay: 0.1
    adam_beta2: 0.95
    truncation_strategy: delete
    freeze_vit: true
    freeze_aligner: true
    beta: 0.1
  full: {learning_rate: 1e-5}
  lora: {learning_rate: 1e-4}
  simpo: {beta: 2.0, cpo_alpha: 1.0, simpo_gamma: 1.0}
  grpo:
    {beta: 0.04, loss_type: grpo, epsilon: 0.2, temperature: 0.9, max_completion_length: 512,
     truncation_strategy: left}
  distill: {beta: 0.5, lmbda: 0.5, temperature: 0.9, max_completion_length: 512}

keys:
  rlhf_type:
    otherwise: "hp has no PPO.\nUse dpo, orpo, simpo, kto, rm, grpo or gkd."
    values:
      dpo: {method: dpo}
      orpo: {method: orpo}
      simpo cpo: {method: simpo}
      kto: {method: kto}
      rm: {method: reward}
      grpo: {method: grpo}
      gkd: {method: distill}
  tuner_type: &tuner
    otherwise: "hp trains LoRA adapters or all weights.\nUse lora or full."
    values: {lora: {fact: lora}, full: {}}
  train_type: *tuner
  loss_type:
    kind: names
    otherwise: "hp has sigmoid and ipo for DPO, and grpo, bnpo, dapo and dr_grpo for GRPO, one at a time.\nChoose one, or remove it."
    values:
      sigmoid simpo kto cross_entropy grpo: {}
      ipo: {method: ipo}
      dapo: {grpo.loss: dapo}
      dr_grpo: {grpo.loss: dr_grpo}
      bnpo: {grpo.loss: dapo, note: "hp's dapo averages over a step's tokens, and this over a micro-batch's."}
  model: model.name_or_path
  model_revision: {to: model.revision, values: {main master: {}}}
  torch_dtype:
    values:
      bfloat16: {training.precision: bf16}
      float16: {training.precision: fp16}
      float32: {training.precision: fp32}
  new_special_tokens: {to: model.new_tokens, kind: names}
  enable_thinking:
    values:
      "true": {model.chat_template_kwargs: {enable_thinking: true}}
      "false": {model.chat_template_kwargs: {enable_thinking: false}}
  quant_bits:
    otherwise: "hp quantizes to 4 bits, as NF4.\nUse 4, or remove it."
    values:
      "4": {model.quantization: nf4, fact: quantized}
      "8": {model.quantization: none, note: "hp has no 8-bit weights, so they stay in 16 bits; model.quantization=nf4 takes less memory."}
  quant_method: &nf4
    when: quantized
    values:
      bnb nf4 true: {}
      hqq eetq quanto fp4 false: {note: "The nearest is bitsandbytes' NF4, with double quantization."}
  bnb_4bit_quant_type: *nf4
  bnb_4bit_use_double_quant: *nf4
  lora_rank: {to: lora.rank, when: lora}
  lora_alpha: {to: lora.alpha, when: lora}
  lora_dropout: {to: lora.dropout, when: lora}
  target_modules: {to: lora.targets, kind: names, when: lora, values: {all-linear: {}}}
  modules_to_save: {to: lora.also_train, kind: names, when: lora}
  use_rslora: {to: lora.use_rslora, when: lora}
  max_length: data.max_seq_len
  loss_scale:
    otherwise: "hp's targets are all answers, the last one or all tokens, each of weight 1.\nUse default, last_round or all."
    values:
      default: {}
      last_round: {data.train_on: last_turn}
      all: {data.train_on: all}
      ignore_empty_think default+ignore_empty_think: {note: &empty_thought "An empty thought is a target, unless enable_thinking: false puts it into the prompt."}
      last_round+ignore_empty_think last_round_with_ignore_empty_think: {data.train_on: last_turn, note: *empty_thought}
  train_dataloader_shuffle: {values: {"true": {}, "false": {data.shuffle: false}}}
  early_stop_interval: training.early_stopping_patience
  sequence_parallel_size: accelerator.cp_size
  deepspeed_autotp_size: accelerator.tp_size
  router_aux_loss_coef:
    to: loss.moe_balance_weight
    when: sft
    note: It weighs DeepSeek-V3's balance loss, and not the model's own.
  ref_model: {to: preference.reference, when: dpo ipo kto}
  label_smoothing: {to: preference.label_smoothing, kind: number, when: dpo}
  rpo_alpha: {to: preference.sft_weight, kind: number, when: dpo ipo}
  cpo_alpha: {to: preference.sft_weight, kind: number, when: simpo}
  simpo_gamma: {to: preference.margin, kind: number, when: simpo}
  desirable_weight: {to: preference.good_weight, kind: number, when: kto}
  undesirable_weight: {to: preference.bad_weight, kind: number, when: kto}
  teacher_model: {to: distill.teacher}
  sft_alpha: {to: distill.sft_weight, kind: number, when: distill}
  lmbda:
    when: distill
    otherwise: "hp distils on the student's samples or on the records' answers, and not on a mixture.\nUse 1 or 0."
    values: {1 1.0: {distill.on_policy: true}, 0 0.0: {distill.on_policy: false}}
  num_generations: {to: grpo.group_size, kind: number, when: grpo}
  reward_weights: {to: grpo.reward_weights, when: grpo}
  epsilon: {to: grpo.epsilon, kind: number, when: grpo}
  epsilon_high: {to: grpo.epsilon_high, kind: number, when: grpo}
  num_iterations: {to: grpo.updates_per_step, kind: number, when: grpo}
  overlong_filter: {to: grpo.mask_truncated, when: grpo}
  max_completion_length: &completion {to: generation.max_new_tokens, when: grpo distill}
  max_new_tokens: *completion
  response_length: *completion
  top_p: {to: generation.top_p, when: grpo distill}
  temperature: {to: generation.temperature, when: grpo distill}
  streaming: {values: {"true": {data.streaming: true}, "false": {}}}

rules: >
  template dataset val_dataset split_dataset_ratio columns use_hf interleave_prob stopping_strategy system
  use_chat_template truncation_strategy packing beta adapters ref_adapters lorap_lr_ratio target_parameters
  freeze_vit freeze_aligner freeze_llm reward_funcs importance_sampling_level scale_rewards

unneeded:
  hp chooses its own attention and kernels, pads nothing, and never holds full logits.: >
    attn_impl experts_impl padding_free padding_side use_logits_to_keep vit_gradient_checkpointing tuner_backend
    lora_dtype bnb_4bit_compute_dtype bnb_4bit_quant_storage hqq_axis enable_npu_model_patch use_swift_lora
    packing_num_proc packing_strategy is_binary_loss_scale
  hp reads the classes and the tokenizer from the model's own files.: >
    model_type ref_model_type teacher_model_type check_model local_repo_path template_backend max_model_len
    load_args load_data_args
  hp tokenizes once on all cores, caches the tokens by content, and judges each column.: >
    load_from_cache_file lazy_tokenize download_mode strict shuffle_buffer_size val_dataset_shuffle
  With --nproc N, hp shards with FSDP, and watches for stalled ranks itself.: >
    device_map max_memory zero_hpz_partition_size ds3_gather_for_generation teacher_deepspeed
    offload_teacher_model use_ray ray_exp_name device_groups
  The same command resumes a run, and hp overwrites only its own files.: >
    add_version create_checkpoint_symlink safe_serialization max_shard_size use_flash_ckpt resume_only_model
  Every step is logged to the run's folder, with tokens, memory and a report.: >
    swanlab_* acc_strategy enable_channel_loss log_completions log_entropy log_rollout_offpolicy_metrics
    wandb_log_unique_prompts
  hp checks every key.: ignore_args_error
  hp samples in the training processes, with no server.: >
    use_vllm vllm_* sleep_level move_model_batches offload_optimizer offload_model enable_flattened_weight_sync
  They fill in the data set self-cognition alone.: model_name model_author
  They are for inference or export, which the commands chat, eval and export do.: >
    num_beams stream logprobs top_logprobs merge_lora infer_backend
  They belong to a method that is switched off.: >
    galore_* lisa_step_interval lora_ga_* fourier_* boft_* vera_* adalora_* llamapro_* reft_* adapter_act
    adapter_length cosine_* repetition_n_grams repetition_max_penalty soft_max_length soft_cache_length chord_mu_*
    ref_model_sync_steps ref_model_mixup_alpha max_resample_times max_turns tau_pos tau_neg discopop_tau

differs:
  hp shuffles all sources together, unless data.shuffle is false.: dataset_shuffle=true
  Set these variables in your shell. For the size of images, hp has data.max_image_tokens.: ENV model_kwargs
  Media get the processor's own settings; data.processor and data.max_image_tokens change them.: max_pixels
  To score generated answers, set eval.metrics or run the eval command.: >
    predict_with_generate eval_metric eval_use_evalscope eval_dataset eval_dataset_args eval_limit
    eval_generation_config extra_eval_args
  The model's chat template decides how tools and reasoning are written.: >
    agent_template preserve_thinking add_non_thinking_prefix=true disable_ignore_empty_think
  Evaluation scores one answer to each prompt.: num_generations_eval
  Rollouts always come from the current weights.: async_generate rollout_importance_sampling_*

refused:
  "it is a key of Megatron-SWIFT, whose files hp does not convert.\nGive the arguments of swift sft, pt or rlhf.": >
    micro_batch_size global_batch_size lr min_lr lr_warmup_* finetune no_save_* *_model_parallel_size
    sequence_parallel recompute_* moe_* cross_entropy_loss_fusion attention_backend train_iters
  "hp runs none of ms-swift's plugins and registries.\nRemove it. A reward is named as module.function, and a data set by its path.": >
    external_plugins custom_register_path custom_dataset_info callbacks optimizer
  "hp trains causal language models.\nRemove it.": task_type=causal_lm num_labels problem_type mrl_dims
  "hp tokenizes the records itself.\nName their files in dataset.": cached_dataset cached_val_dataset
  "hp has plain LoRA and rsLoRA, on modules that are listed by name.\nRemove it.": >
    use_dora lora_bias=none init_weights=true target_regex
  "hp has AdamW and Muon.\nRemove it; lora_rank or optim: adamw_8bit saves memory too.": use_galore lisa_activated_layers
  "hp freezes parameters, and sets rates, by a regex on their names.\nRemove it, and add model.freeze or optimizer.groups to the result.": >
    freeze_parameters* trainable_parameters* vit_lr aligner_lr
  "hp trains the model as its own files describe it.\nRemove it, or change a copy of the model.": >
    rope_scaling init_strategy ref_model_revision teacher_model_revision teacher_adapters
  "hp has no equal of this way to write or count the records.\nRemove it.": >
    response_prefix norm_bbox disable_auto_column_mapping packing_length max_epochs
  "hp names a reward model among its rewards.\nRemove it, and add model:NAME to grpo.rewards in the result.": >
    reward_model* reward_adapters reward_template
  "hp's reward models have no term that centres their scores.\nRemove it.": center_rewards_coefficient
  "hp has no such loss.\nRemove it.": >
    enable_dft_loss loss_weights ld_alpha delta top_entropy_quantile=1.0 advantage_estimator=grpo kl_in_reward
    advantage_reweight rlsd_* sdar_* fipo_* real_tau chord_sft_* chord_enable_phi_function seq_kd gkd_logits_topk
    teacher_kl_coef teacher_model_server off_policy_sequence_mask_delta
  "hp's rollouts have one turn.\nRemove it.": multi_turn_scheduler use_gym_env gym_env completion_length_limit_scope=per_round
  "hp samples with a temperature and top_p alone.\nRemove it.": >
    top_k=-1 min_p repetition_penalty=1.0 stop_words structured_outputs_regex
  "hp's reference stays the weights that the run began with.\nRemove it.": sync_ref_model
  "hp learns from all of a step's rollouts, and from no others.\nRemove it; the batch size and the accumulation make a step.": >
    generation_batch_size steps_per_generation dynamic_sample

lists:
  rewards: {accuracy: number_match}
  # The role in hp of each name that `columns` may give.
  columns:
    {query: user, prompt: user, question: user, problem: user, instruction: user, input: extra,
     response: assistant, answer: assistant, output: assistant, solution: assistant, text: assistant,
     messages: messages, conversations: messages, system: system, history: history, tools: tools,
     rejected_response: rejected, label: label, images: images, videos: videos}
  signs:
    rlhf: beta ref_model ref_adapters rpo_alpha label_smoothing ld_alpha loss_weights
    prompt: messages conversation conversations query prompt input instruction question problem
    answer: response answer output targets target solution text completion content
