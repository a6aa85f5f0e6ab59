# The config of Axolotl 0.19. table.py describes the format.
name: Axolotl
sections: special_tokens trl vllm peft
spellings:
  per_device_train_batch_size: micro_batch_size
  num_train_epochs: num_epochs
  optim: optimizer
  lr_scheduler_type: lr_scheduler
  packing: sample_packing
  val_size: val_set_size
  model_revision: revision_of_model

defaults:
  all:
    output_dir: model-out
    sequence_len: 512
    excess_length_strategy: drop
    micro_batch_size: 1
    num_epochs: 1
    lr_scheduler: cosine
    warmup_ratio: 0.03
    save_total_limit: 4
  simpo: {rl_beta: 0.1, cpo_alpha: 1.0}
  grpo: {trl.epsilon: 0.2}

keys:
  rl:
    otherwise: "hp's methods are dpo, ipo, simpo, orpo, kto and grpo.\nChoose one."
    values:
      dpo: {method: dpo}
      ipo: {method: ipo}
      simpo: {method: simpo}
      orpo: {method: orpo, note: "ORPO's cross-entropy is on the chosen answer alone, and not on the prompt."}
      kto: {method: kto}
      grpo: {method: grpo}
  reward_model: {values: {"true": {method: reward}, "false": {}}}
  dpo_loss_type:
    when: dpo
    kind: names
    otherwise: "hp's losses on pairs are sigmoid and ipo, one at a time.\nChoose one."
    values: {sigmoid: {method: dpo}, ipo: {method: ipo}}
  adapter:
    otherwise: "hp's adapter is LoRA.\nUse lora or qlora."
    values: {lora: {fact: lora}, qlora: {fact: lora, model.quantization: nf4}}
  base_model: model.name_or_path
  processor_type: {values: {autoprocessor: {fact: vlm}}, otherwise: "hp uses the model's own processor.\nUse AutoProcessor."}
  reinit_weights: model.from_scratch
  load_in_4bit: {values: {"true": {model.quantization: nf4}, "false": {}}}
  load_in_8bit:
    values:
      "true": {model.quantization: none, note: "hp has no 8-bit weights, so they stay in 16 bits; model.quantization=nf4 takes less memory."}
      "false": {}
  chat_template_kwargs: model.chat_template_kwargs
  trl.chat_template_kwargs: model.chat_template_kwargs
  tokens: {to: model.new_tokens, kind: names}
  special_tokens.additional_special_tokens: {to: model.new_tokens, kind: names}
  special_tokens.eos_token: model.eos_token
  selective_checkpointing: {values: {"true": {model.activation_checkpointing: selective}, "false": {}}}
  lora_r: {to: lora.rank, when: lora}
  lora_alpha: {to: lora.alpha, when: lora}
  lora_dropout: {to: lora.dropout, when: lora}
  lora_target_modules: {to: lora.targets, kind: names, when: lora, values: {all-linear: {}}}
  lora_modules_to_save: {to: lora.also_train, kind: names, when: lora}
  peft_use_rslora: {to: lora.use_rslora, when: lora}
  sequence_len: data.max_seq_len
  excess_length_strategy:
    values: {drop: {data.too_long: drop}, truncate: {data.too_long: cut}, raise: {data.too_long: error}}
  train_on_inputs: {when: sft, values: {"true": {data.train_on: all}, "false": {data.train_on: assistant}}}
  dataset_exact_deduplication: data.deduplicate
  default_system_message: data.system
  curriculum_sampling: {values: {"true": {data.shuffle: false}, "false": {}}}
  early_stopping_patience: training.early_stopping_patience
  gc_collect_steps: training.gc_steps
  fp8: {values: {"true": {training.low_precision: fp8}, "false": {}}}
  tensor_parallel_size: accelerator.tp_size
  context_parallel_size: accelerator.cp_size
  sequence_parallel_degree: accelerator.cp_size
  dp_shard_size: fsdp_config.dp_shard_size
  use_tensorboard: metrics.tensorboard
  use_wandb: wandb.enabled
  wandb_project: wandb.project
  wandb_entity: wandb.entity
  rl_beta: &beta {to: preference.beta, kind: number, when: dpo ipo simpo orpo kto}
  dpo_beta: *beta
  orpo_alpha: {to: preference.beta, kind: number, when: orpo}
  simpo_gamma: {to: preference.margin, kind: number, when: simpo}
  cpo_alpha: {to: preference.sft_weight, kind: number, when: simpo}
  rpo_alpha: {to: preference.sft_weight, kind: number, when: dpo ipo}
  dpo_label_smoothing: {to: preference.label_smoothing, kind: number, when: dpo}
  kto_desirable_weight: {to: preference.good_weight, kind: number, when: kto}
  kto_undesirable_weight: {to: preference.bad_weight, kind: number, when: kto}
  trl.num_generations: {to: grpo.group_size, kind: number, when: grpo}
  trl.reward_weights: {to: grpo.reward_weights, when: grpo}
  trl.epsilon: {to: grpo.epsilon, kind: number, when: grpo}
  trl.epsilon_high: {to: grpo.epsilon_high, kind: number, when: grpo}
  trl.num_iterations: {to: grpo.updates_per_step, kind: number, when: grpo}
  trl.mask_truncated_completions: {to: grpo.mask_truncated, when: grpo}
  trl.max_completion_length: {to: generation.max_new_tokens, when: grpo}
  trl.top_p: {to: generation.top_p, when: grpo}
  trl.temperature: {to: generation.temperature, when: grpo}
  trl.loss_type:
    when: grpo
    otherwise: "hp's losses are grpo, bnpo, dapo and dr_grpo.\nChoose one."
    values:
      dapo: {grpo.loss: dapo}
      dr_grpo: {grpo.loss: dr_grpo}
      grpo: {}
      bnpo: {grpo.loss: dapo, note: "hp's dapo averages over a step's tokens, and this over a micro-batch's."}
  streaming: {values: {"true": {data.streaming: true}, "false": {}}}

rules: >
  datasets test_datasets pretraining_dataset val_set_size sample_packing batch_size chat_template
  chat_template_jinja plugins lora_target_linear lora_target_parameters lora_model_dir loraplus_lr_ratio
  unfrozen_parameters freeze_mm_modules cosine_min_lr_ratio bfloat16 float16 float32 trl.beta trl.reward_funcs
  trl.importance_sampling_level trl.scale_rewards

unneeded:
  hp chooses its own attention and kernels, pads nothing, and never holds full logits.: >
    *_attention flash_attn_* flash_optimum flex_attn_* fused_attn_kernel gemma4_hybrid_attn_impl sdpa_varlen
    lora_*_kernel unsloth_* liger_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* use_kernels
    experts_implementation llama4_linearized_experts pad_to_sequence_len batch_flattening special_tokens.pad_token
    dpo_use_liger_kernel dpo_padding_free dpo_use_logits_to_keep trl.use_liger_loss fp8_* fp32_norm*
    embeddings_skip_upcast peft_autocast_adapter_dtype gc_steps precompute_ref_log_probs deepcompile
    quantize_moe_experts
  hp reads the classes and the tokenizer from the model's own files.: >
    model_type type_of_model tokenizer_type tokenizer_use_* tokenizer_legacy tokenizer_save_jinja_files
    cls_model_config is_*_derived_model lora_fan_in_fan_out peft_ensure_weight_tying peft_layers_pattern
  hp sizes its micro-batches itself, with the same result.: >
    eval_batch_size eval_sample_packing sample_packing_* multipack_real_batches pretrain_multipack_*
    streaming_multipack_buffer_size max_packed_sequence_len
  hp tokenizes once on all cores, caches the tokens by content, and judges each column.: >
    dataset_prepared_path dataset_processes dataset_keep_in_memory skip_prepare_dataset is_preprocess
    num_dataset_shards_to_save preprocess_iterable total_num_tokens total_supervised_tokens
  With --nproc N, hp shards with FSDP, and watches for stalled ranks itself.: >
    ddp fsdp_* device device_map world_size dp_replicate_size heads_k_stride ring_attn_func max_memory
    gpu_memory_limit qlora_sharded_model_loading lora_on_cpu experimental_skip_move_to_device use_ray ray_*
    resources_per_worker
  The same command resumes a run, and hp overwrites only its own files.: >
    auto_resume_from_checkpoints save_first_step dynamic_checkpoint axolotl_config_path
  Every step is logged to the run's folder, with tokens, memory and a report.: >
    wandb_* mlflow_* hf_mlflow_log_artifacts comet_* otel_* include_tkps profiler_steps* eval_table_size
    trl.log_* trl.num_completions_to_print
  hp uploads nothing, and takes the Hub's token from HF_TOKEN.: hf_use_auth_token push_dataset_to_hub
  hp checks every key.: strict
  hp grows the embedding where new tokens need it, and trains their rows.: >
    resize_token_embeddings_to_32x mean_resizing_embeddings shrink_embeddings
  hp samples in the training processes, with no server.: >
    vllm.* trl.use_vllm trl.vllm_* trl.reward_num_workers trl.skip_zero_advantage_batches trl.use_data_producer
    trl.prefetch_depth trl.streaming_* trl.replay_recompute_logps trl.reroll_max_groups
  They are for inference or export, which the commands chat, eval and export do.: >
    gradio_* merge_lora merge_method generation_* num_generation_samples eval_max_new_tokens quantization
  They belong to a method that is switched off.: >
    qgalore_* dion_* relora_* lisa_step_interval lisa_layers_attribute pose_* eaft_* scaling_softmax_* ebft
    adam_epsilon2 adam_beta3 lr_div_factor torchdistx_path loraplus_lr_embedding bench_* num_labels
    trl.ref_model_* trl.entropy_target trl.entropy_coef_* max_prompt_len

differs:
  hp evaluates after each epoch; training.eval_steps makes that more often.: evals_per_epoch
  hp saves every 30 minutes and at the end; checkpoint.every_steps adds to that.: saves_per_epoch
  hp stops on a loss that is not finite; monitor.global_norm_spike_threshold watches the gradient.: loss_watchdog_*
  hp uploads nothing; `hf upload NAME RUN/model` does.: hub_model_id
  hp shuffles all sources together, unless data.shuffle is false.: >
    shuffle_merged_datasets=true shuffle_before_merging_datasets
  data.max_seq_len holds for evaluation too.: eval_sequence_len
  The tokenizer's and the template's own tokens stay.: >
    special_tokens.bos_token special_tokens.unk_token eot_tokens fix_untrained_tokens
  To score generated answers, set eval.metrics or run the eval command.: >
    do_causal_lm_eval eval_causal_lm_metrics do_bench_eval generate_samples dpo_generate_during_eval
  hp logs to metrics.jsonl, TensorBoard, W&B and Iceberg, and to no other service.: >
    use_mlflow use_comet use_trackio use_otel_metrics
  Media get the processor's own settings; data.processor and data.max_image_tokens change them.: >
    image_size image_resize_algorithm processor_kwargs
  hp keeps the weights on the device; `plan` says what fits.: layer_offloading ple_cpu_offload
  Quantized weights are NF4 with double quantization, or as the checkpoint has them.: >
    bnb_config_kwargs model_quantization_config*
  Rollouts always come from the current weights.: trl.async_prefetch
  The KL term is weighted by the probability ratio.: trl.use_bias_correction_kl=true

refused:
  "hp's warm-up is linear.\nRemove it.": lr_quadratic_warmup
  "hp's reward models score whole answers.\nUse reward_model, on pairs.": process_reward_model
  "hp's reward models have no term that centres their scores.\nRemove it.": center_rewards_coefficient
  "hp has plain LoRA and rsLoRA, of one rank, in every layer.\nRemove it.": >
    peft_use_dora peft_layers_to_transform peft_layer_replication peft_init_lora_weights=true peft.loftq_config
    lora_rank_pattern lora_alpha_pattern peft_trainable_token_indices relora jagged_restart_*
  "hp has no such method.\nRemove it.": >
    qat lisa_n_layers use_pose use_eaft use_onebitllms trainer_cls noisy_embedding_alpha dpo_use_weighting
    dpo_loss_weights dpo_norm_loss cosine_constant_lr_ratio trl.entropy_coef trl.use_adaptive_entropy
    trl.off_policy_mask_threshold trl.rollout_func trl.multi_objective_aggregation=sum_then_normalize
  "hp does not read GPTQ weights.\nName the model that they were made from, with load_in_4bit.": gptq
  "hp trains the model as its own files describe it.\nRemove it, or change a copy of the model.": >
    base_model_config tokenizer_config overrides_of_model_* model_config model_kwargs rope_scaling s2_attention
    scaling_softmax added_tokens_overrides role_boundaries
  "hp sets rates by a regex on parameter names.\nRemove it, and add optimizer.groups to the result.": >
    lr_groups embedding_lr embedding_lr_scale
  "hp does not select records in this way.\nRemove it, or filter the data.": >
    dataset_shard_num dataset_shard_idx min_sample_len pretraining_sample_concatenation
  "hp samples with a temperature and top_p alone.\nRemove it.": >
    trl.top_k trl.min_p trl.repetition_penalty=1.0 trl.generation_kwargs trl.vllm_guided_decoding_regex
  "hp's reference stays the weights that the run began with.\nRemove it.": trl.sync_ref_model
  "hp learns from all of a step's rollouts, and from no others.\nRemove it; the batch size and the accumulation make a step.": >
    trl.generation_batch_size trl.steps_per_generation trl.replay_buffer_size trl.reroll_start_fraction=1.0

lists:
  # The columns that each type of data set reads. With none, hp finds them by itself.
  data_types:
    alpaca alpaca_chat alpaca_instruct alpaca_chat.load_concise alpaca_chat.load_no_prompt alpaca_instruct.load_no_prompt:
      {user: instruction, extra: input, assistant: output}
    gpteacher: {user: instruction, extra: input, assistant: response}
    alpaca_chat.load_qa: {user: question, assistant: answer}
    alpaca_w_system.load_open_orca alpaca_w_system.load_open_orca_chatml:
      {system: system_prompt, user: question, assistant: response}
    chat_template chat_template.default sharegpt: {messages: messages}
    completion pretrain: {text: text}
    bradley_terry.chat_template: {system: system, user: input, chosen: chosen, rejected: rejected}
    custom: {user: instruction, assistant: output}
    custom_pairs: {user: prompt, chosen: chosen, rejected: rejected}
    custom_labels: {user: prompt, assistant: completion, label: label}
    passthrough passthrough.default chat_template.argilla chat_template.argilla_chat zephyr.nectar: {}
    chatml.default chatml.argilla chatml.argilla_chat chatml.icr chatml.intel chatml.prompt_pairs chatml.ultra: {}
    llama3.default llama3.argilla llama3.argilla_chat llama3.icr llama3.intel llama3.prompt_pairs llama3.ultra: {}
  columns:
    {field: text, text_column: text, field_messages: messages, field_tools: tools, field_system: system,
     field_instruction: user, field_prompt: user, field_input: extra, field_output: assistant,
     field_completion: assistant, field_chosen: chosen, field_rejected: rejected, field_label: label}
  # The values of a data set's other keys with which hp does the same. `*` is any.
  data_keys:
    ds_type: ["*"]
    preprocess_shards: ["*"]
    trust_remote_code: ["*"]
    template_thinking_key: ["*"]
    roles_to_train: [[assistant], [gpt], [gpt, assistant], [assistant, gpt]]
    train_on_eos: [turn]
    train_on_eot: [turn]
    field_thinking: [reasoning_content, reasoning, thinking]
    message_field_training: [train, training, weight, loss]
  # These only make training faster.
  plugins: {CutCrossEntropyPlugin: true, LigerPlugin: true, KernelsPlugin: true}
