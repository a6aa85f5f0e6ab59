# The keys of transformers' TrainingArguments, which all the tools take. table.py describes the format.
name: transformers
base: null
sections: lr_scheduler_kwargs fsdp_config

keys:
  output_dir: output_dir
  learning_rate: {to: optimizer.lr, kind: number}
  weight_decay: {to: optimizer.weight_decay, kind: number}
  adam_epsilon: optimizer.eps
  max_grad_norm: training.max_grad_norm
  seed: training.seed
  full_determinism: training.enable_full_determinism
  torch_empty_cache_steps: training.empty_cache_steps
  save_total_limit: checkpoint.keep
  label_smoothing_factor: {to: loss.label_smoothing, when: sft}
  model_revision: {to: model.revision, values: {main: {}}}
  use_cpu: {values: {"true": {training.device: cpu}, "false": {}}}
  optim:
    otherwise: "hp has AdamW, with 32-bit or 8-bit moments, and Muon.\nChoose one, and a learning rate for it."
    values:
      adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_xla adamw_torch_npu_fused:
        optimizer.name: adamw
      adamw_8bit adamw_bnb_8bit: {optimizer.name: adamw_8bit}
      paged_adamw_32bit adamw_anyprecision optimi_adamw:
        optimizer.name: adamw
        note: The nearest is AdamW with fp32 moments, which are not paged to the host.
      paged_adamw_8bit adamw_torch_8bit adamw_torch_4bit ao_adamw_8bit ao_adamw_4bit ao_adamw_fp8:
        optimizer.name: adamw_8bit
        note: The nearest is bitsandbytes' AdamW with 8-bit moments, which are not paged to the host.
      muon:
        optimizer.name: muon
        note: hp scales Muon's update to the size of AdamW's, so check the learning rate.
  lr_scheduler_type:
    otherwise: "hp's schedules are cosine, linear, constant and wsd.\nChoose one."
    values:
      cosine cosine_with_min_lr cosine_warmup_with_min_lr cosine_with_restarts: {lr_scheduler.name: cosine}
      linear polynomial: {lr_scheduler.name: linear}
      constant constant_with_warmup: {lr_scheduler.name: constant}
      warmup_stable_decay: {lr_scheduler.name: wsd}
  lr_scheduler_kwargs.min_lr: lr_scheduler.min_lr
  lr_scheduler_kwargs.lr_end: lr_scheduler.min_lr
  gradient_checkpointing: &recompute
    values:
      true unsloth: {model.activation_checkpointing: full}
      offload offload_disk: {model.activation_checkpointing: offload}
      "false": {model.activation_checkpointing: none}
  activation_checkpointing: *recompute
  fsdp_config.activation_checkpointing: {values: {"true": {model.activation_checkpointing: full}, "false": {}}}
  activation_offloading: {values: {true legacy disk hidden_states: {model.activation_checkpointing: offload}, "false": {}}}
  fsdp_config.offload_params: fsdp_config.cpu_offload
  fsdp_config.fsdp_offload_params: fsdp_config.cpu_offload
  load_best_model_at_end: {values: {"true": {checkpoint.export: best}, "false": {}}}
  metric_for_best_model:
    values: {loss eval_loss: {}}
    otherwise: "hp's metrics have other names.\nRemove it, and set eval.metrics and checkpoint.best_metric in the result."
  train_sampling_strategy:
    values:
      random: {}
      sequential: {data.shuffle: false}
      group_by_length: {note: "Records are drawn at random, since hp pads nothing."}
  resume_from_checkpoint:
    values: {true false: {}}
    otherwise: "hp cannot resume another tool's checkpoint.\nRemove it. To go on from its weights, name it as the model."

rules: >
  per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps warmup_steps warmup_ratio
  lr_scheduler_kwargs.min_lr_rate lr_scheduler_kwargs.min_lr_ratio adam_beta1 adam_beta2 bf16 fp16
  lr_scheduler_kwargs.num_decay_steps lr_scheduler_kwargs.num_stable_steps lr_scheduler_kwargs.decay_type
  logging_steps logging_strategy save_steps save_strategy eval_steps eval_strategy report_to deepspeed

unneeded:
  hp chooses its own attention and kernels, pads nothing, and never holds full logits.: >
    attn_implementation use_liger_kernel liger_kernel_config torch_compile* tf32 use_cache pad_to_multiple_of
    gradient_checkpointing_kwargs activation_checkpointing_kwargs low_cpu_mem_usage
  hp sizes its micro-batches itself, with the same result.: >
    per_device_eval_batch_size auto_find_batch_size eval_accumulation_steps average_tokens_across_devices
  hp tokenizes once on all cores, caches the tokens by content, and judges each column.: >
    dataloader_* remove_unused_columns label_names length_column_name dataset_num_proc ignore_data_skip
  With --nproc N, hp shards with FSDP, and watches for stalled ranks itself.: >
    ddp_* fsdp fsdp_config.* local_rank accelerator_config parallelism_config log_on_each_node save_on_each_node
  The same command resumes a run, and hp overwrites only its own files.: >
    overwrite_output_dir restore_callback_states_from_checkpoint enable_jit_checkpoint save_safetensors
  The command says what is done, and evaluation comes before training, after it and after each epoch.: >
    do_train do_eval eval_on_start eval_delay evaluation_strategy eval_do_concat_batches eval_use_gather_object
    prediction_loss_only bf16_full_eval fp16_full_eval include_for_metrics batch_eval_metrics greater_is_better
  Every step is logged to the run's folder, with tokens, memory and a report.: >
    logging_* log_level* disable_tqdm run_name project include_num_input_tokens_seen include_tokens_per_second
    skip_memory_metrics debug
  hp uploads nothing, and takes the Hub's token from HF_TOKEN.: hub_* trackio_*

differs:
  hp uploads nothing; `hf upload NAME RUN/model` does.: push_to_hub
  Checkpoints hold the optimizer too, and model/ holds the weights alone.: save_only_model
  An epoch's last step may be short.: dataloader_drop_last
  Records are drawn at random, since hp pads nothing.: group_by_length
  training.seed orders the data too.: data_seed
  If the model needs code of its own, and you trust its authors, add model.trust_remote_code=true to each command.: >
    trust_remote_code model_init_kwargs.trust_remote_code

refused:
  "hp adds no noise to the embeddings.\nRemove it.": neftune_noise_alpha
  "hp's optimizers take no further arguments.\nRemove it.": optim_args optim_target_modules
  "hp's schedules have no such setting.\nRemove it.": >
    lr_scheduler_kwargs.* lr_scheduler_kwargs.power=1.0 lr_scheduler_kwargs.num_cycles=0.5
    lr_scheduler_kwargs.warmup_type=linear
  "hp cannot train without training.\nUse its commands eval and chat.": do_predict

lists:
  # The columns and the words in a turn that hp reads without a mapping.
  usual_columns:
    messages: messages conversations conversation
    user: instruction prompt question query input
    extra: input context
    assistant: output response completion answer
    history: history
    system: system system_prompt
    tools: tools
    text: text
    images: images image
    videos: videos video
    chosen: chosen
    rejected: rejected
    label: label kto_tag
  # The columns that hp uses by their names: in any record, in one whose columns are not mapped, and beside a
  # question that is not.
  optional_columns:
    always: system system_prompt system_message system_instruction tools functions
    unmapped: reasoning_content reasoning thinking thought thoughts cot complex_cot chain_of_thought rationale reasoning_trace
    beside_a_question: >
      history input context contexts documents passages passage paragraph article story document background facts
      body choices options answer_choices answer_options alternatives
  usual_tags:
    role: role from speaker
    content: content value text
    system: system developer
    user: user human prompter
    assistant: assistant gpt chatgpt model bot chatbot ai
    function: function_call tool_call
    tool: tool observation function ipython tool_response
  rewards:
    accuracy_reward: trl.rewards:accuracy_reward
    reasoning_accuracy_reward: trl.rewards:reasoning_accuracy_reward
    think_format_reward: trl.rewards:think_format_reward
