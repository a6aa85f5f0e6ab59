# The YAML files of TRL 1.20's command line, and its experimental CPO, ORPO and GKD. table.py describes the format.
name: TRL
sections: model_init_kwargs teacher_model_init_kwargs
spellings: {val_size: test_split_size}

defaults:
  all:
    output_dir: trainer_output
    per_device_train_batch_size: 8
    num_train_epochs: 3
    learning_rate: 1e-6
    lr_scheduler_type: linear
    max_length: 1024
    lora_r: 16
    lora_alpha: 32
    lora_dropout: 0.05
  sft: {learning_rate: 2e-5}
  reward: {learning_rate: 1e-4}
  simpo: {beta: 0.1, cpo_alpha: 1.0}
  kto: {train_sampling_strategy: sequential}
  grpo: {epsilon: 0.2}
  distill: {beta: 1.0, lmbda: 1}
  gkd: {beta: 0.5, lmbda: 0.5, temperature: 0.9, max_new_tokens: 128, learning_rate: 2e-5}

keys:
  use_peft: {values: {"true": {fact: lora}, "false": {}}}
  lora_task_type:
    otherwise: "hp trains language models and reward models.\nUse CAUSAL_LM or SEQ_CLS."
    values: {causal_lm seq_cls: {}}
  model_name_or_path: model.name_or_path
  model_init_kwargs.revision: model.revision
  chat_template_path: model.chat_template
  chat_template_kwargs: model.chat_template_kwargs
  eos_token: model.eos_token
  load_in_4bit: {values: {"true": {model.quantization: nf4, fact: quantized}, "false": {}}}
  load_in_8bit:
    values:
      "true": {model.quantization: none, note: "hp has no 8-bit weights, so they stay in 16 bits; model.quantization=nf4 takes less memory."}
      "false": {}
  bnb_4bit_quant_type: &nf4
    when: quantized
    values:
      nf4 true: {}
      fp4 false: {note: "The nearest is NF4, with double quantization."}
  use_bnb_nested_quant: *nf4
  lora_r: {to: lora.rank, when: lora}
  lora_alpha: {to: lora.alpha, when: lora}
  lora_dropout: {to: lora.dropout, when: lora}
  lora_target_modules: {to: lora.targets, kind: names, when: lora, values: {all-linear: {}}}
  lora_modules_to_save: {to: lora.also_train, kind: names, when: lora}
  use_rslora: {to: lora.use_rslora, when: lora}
  max_length: {to: data.max_seq_len, when: sft dpo ipo simpo orpo kto gkd}
  max_prompt_length: {to: data.max_seq_len, when: grpo}
  router_aux_loss_coef:
    to: loss.moe_balance_weight
    when: sft
    note: It weighs DeepSeek-V3's balance loss, and not the model's own.
  loss_type:
    kind: names
    otherwise: "hp has SFT's nll; sigmoid, ipo, simpo and kto; and grpo, bnpo, dapo and dr_grpo, one at a time.\nChoose one."
    values:
      nll chunked_nll sigmoid ipo simpo kto: {}
      dapo: {grpo.loss: dapo}
      dr_grpo: {grpo.loss: dr_grpo}
      grpo: {}
      bnpo: {grpo.loss: dapo, note: "hp's dapo averages over a step's tokens, and this over a micro-batch's."}
  label_smoothing: {to: preference.label_smoothing, kind: number, when: dpo}
  simpo_gamma: {to: preference.margin, kind: number, when: simpo}
  cpo_alpha: {to: preference.sft_weight, kind: number, when: simpo}
  rpo_alpha: {to: preference.sft_weight, kind: number, when: dpo ipo}
  desirable_weight: {to: preference.good_weight, kind: number, when: kto}
  undesirable_weight: {to: preference.bad_weight, kind: number, when: kto}
  teacher_model_name_or_path: distill.teacher
  lmbda:
    when: distill
    otherwise: "hp distils on the student's samples or on the records' answers, and not on a mixture.\nUse 1 or 0."
    values: {1 1.0: {distill.on_policy: true}, 0 0.0: {distill.on_policy: false}}
  max_new_tokens: {to: generation.max_new_tokens, when: distill}
  shuffle_dataset: {when: grpo, values: {"true": {}, "false": {data.shuffle: false}}}
  num_generations: {to: grpo.group_size, kind: number, when: grpo}
  reward_weights: {to: grpo.reward_weights, when: grpo}
  epsilon: {to: grpo.epsilon, kind: number, when: grpo}
  epsilon_high: {to: grpo.epsilon_high, kind: number, when: grpo}
  num_iterations: {to: grpo.updates_per_step, kind: number, when: grpo}
  mask_truncated_completions: {to: grpo.mask_truncated, when: grpo}
  max_completion_length: {to: generation.max_new_tokens, when: grpo distill}
  top_p: {to: generation.top_p, when: grpo distill}
  temperature: {to: generation.temperature, when: grpo distill}
  streaming: {values: {"true": {data.streaming: true}, "false": {}}}
  dataset_streaming: {values: {"true": {data.streaming: true}, "false": {}}}

rules: >
  dataset_name dataset_config dataset_train_split dataset_test_split datasets test_split_size dataset_text_field
  assistant_only_loss completion_only_loss packing packing_strategy beta max_seq_length lora_target_parameters reward_funcs
  importance_sampling_level scale_rewards

unneeded:
  hp chooses its own attention and kernels, pads nothing, and never holds full logits.: >
    padding_free padding_value pad_token use_liger_loss cast_lm_head_to_fp32 bnb_4bit_quant_storage
    precompute_ref_* model_init_kwargs.attn_implementation model_init_kwargs.use_cache
    teacher_model_init_kwargs.attn_implementation use_logits_to_keep is_encoder_decoder
  hp keeps fp32 master weights, and training.precision says what it computes in.: >
    dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype teacher_model_init_kwargs.dtype
  hp sizes its micro-batches itself, with the same result.: eval_packing
  hp tokenizes once on all cores, caches the tokens by content, and judges each column.: preprocessing_num_workers
  With --nproc N, hp shards with FSDP, and watches for stalled ranks itself.: >
    ignore_bias_buffers ds3_gather_for_generation num_processes num_machines accelerate_config
  Every step is logged to the run's folder, with tokens, memory and a report.: >
    log_completions* log_multimodal log_unique_prompts num_completions_to_print
  hp samples in the training processes, with no server.: >
    use_vllm vllm_* cache_implementation use_transformers_* transformers_continuous_batching_config
  They belong to a method that is switched off.: >
    ref_model_mixup_alpha ref_model_sync_steps f_alpha_divergence_coef discopop_tau sapo_* vespo_* entropy_target
    entropy_coef_*

differs:
  hp turns all dropout off for preferences and GRPO, and keeps it for distillation.: disable_dropout=true
  Evaluation scores one answer to each prompt.: num_generations_eval
  To score generated answers, set eval.metrics or run the eval command.: generate_during_eval
  The KL term is weighted by the probability ratio.: use_bias_correction_kl=true
  Set these variables in your shell.: env

refused:
  "hp has plain LoRA and rsLoRA, on causal language models.\nRemove it.": use_dora
  "hp names a reward model among its rewards.\nRemove it, and add model:NAME to grpo.rewards in the result.": >
    reward_model_name_or_path reward_model_path
  "hp's reward models have no term that centres their scores.\nRemove it.": center_rewards_coefficient
  "hp has no such loss.\nRemove it.": >
    loss_weights ld_alpha f_divergence_type=reverse_kl use_weighting alpha delta top_entropy_quantile=1.0
    entropy_coef use_adaptive_entropy off_policy_mask_threshold seq_kd
    multi_objective_aggregation=sum_then_normalize
  "it is a key of the alignment handbook's scripts, and not of TRL.\nName the data with dataset_name or datasets, and its split with dataset_train_split.": >
    dataset_mixer dataset_splits dataset_configs
  "hp keeps a long record's start.\nRemove it.": truncation_mode=keep_start
  "hp trains the model as its own files describe it.\nRemove it, or change a copy of the model.": >
    model_init_kwargs.* teacher_model_init_kwargs.* teacher_model_revision=main
  "hp prepares the records itself, and calls no tools.\nRemove it.": dataset_kwargs max_tool_calling_iterations
  "hp samples with a temperature and top_p alone.\nRemove it.": >
    top_k min_p repetition_penalty=1.0 generation_kwargs vllm_structured_outputs_regex
  "hp's reference stays the weights that the run began with.\nRemove it.": sync_ref_model
  "hp learns from all of a step's rollouts, and from no others.\nRemove it; the batch size and the accumulation make a step.": >
    generation_batch_size steps_per_generation

lists:
  # Without a sign of its method, a file is taken for this one in hp-post-train.
  post_training: {method: dpo, note: "No key names TRL's trainer, and this is taken for DPO. For KTO or a reward model, change the method."}
  further_signs: {}
  # What to say if the file has no other sign of its method than these keys, which several trainers take.
  doubts:
    This is taken for DPO. If the file is for KTO or ORPO, change the method.: beta precompute_ref_log_probs max_prompt_length
    This is taken for GRPO. RLOO takes the same keys, and hp does not have its loss.: reward_funcs num_generations
  # The first method of which the file has a key.
  methods:
    reward: lora_task_type=seq_cls center_rewards_coefficient
    distill: teacher_model_name_or_path
    grpo: reward_funcs reward_model_name_or_path num_generations loss_type=dapo loss_type=dr_grpo loss_type=grpo loss_type=bnpo
    kto: desirable_weight undesirable_weight loss_type=kto
    simpo: loss_type=simpo
    ipo: loss_type=ipo
    dpo: beta loss_type=sigmoid label_smoothing precompute_ref_log_probs max_prompt_length rpo_alpha
    sft: packing dataset_text_field assistant_only_loss completion_only_loss chat_template_path eos_token loss_type=nll
