# The arguments of LLaMA-Factory 0.9.5. table.py describes the format.
name: LLaMA-Factory

defaults:
  all:
    output_dir: trainer_output
    stage: sft
    finetuning_type: lora
    pref_loss: sigmoid
    pref_beta: 0.1
    simpo_gamma: 0.5
    lora_rank: 8
    cutoff_len: 2048
    per_device_train_batch_size: 8
    num_train_epochs: 3
    learning_rate: 5e-5
    lr_scheduler_type: linear
    freeze_trainable_layers: 2
    freeze_vision_tower: true
    freeze_multi_modal_projector: true
    image_max_pixels: 589824
  text: {packing: true}

keys:
  stage:
    otherwise: "hp has no PPO.\nUse sft, pt, rm, dpo or kto. hp-post-train's GRPO learns from a reward model, as model:FOLDER."
    values:
      sft: {}
      pt: {fact: text}
      dpo: {method: dpo}
      kto: {method: kto}
      rm: {method: reward}
  pref_loss:
    when: dpo
    otherwise: "hp's losses on pairs are sigmoid, ipo, orpo and simpo.\nChoose one."
    values: {sigmoid: {method: dpo}, ipo: {method: ipo}, orpo: {method: orpo}, simpo: {method: simpo}}
  finetuning_type:
    otherwise: "hp trains LoRA adapters, all weights or some layers.\nUse lora, full or freeze."
    values: {lora: {fact: lora}, full freeze: {}}
  model_name_or_path: model.name_or_path
  train_from_scratch: model.from_scratch
  add_tokens: {to: model.new_tokens, kind: names}
  add_special_tokens: {to: model.new_tokens, kind: names}
  enable_thinking:
    values:
      "true": {}
      "false": {model.chat_template_kwargs: {enable_thinking: false}}
  disable_gradient_checkpointing:
    values: {"true": {model.activation_checkpointing: none}, "false": {model.activation_checkpointing: full}}
  use_unsloth_gc: {values: {"true": {model.activation_checkpointing: offload}, "false": {}}}
  quantization_bit:
    otherwise: "hp quantizes to 4 bits, as NF4.\nUse 4, or remove it."
    values:
      "4": {model.quantization: nf4, fact: quantized}
      "8": {model.quantization: none, note: "hp has no 8-bit weights, so they stay in 16 bits; model.quantization=nf4 takes less memory."}
  quantization_method: &nf4
    when: quantized
    values:
      bnb bitsandbytes nf4 true: {}
      hqq eetq fp4 false: {note: "The nearest is bitsandbytes' NF4, with double quantization."}
  quantization_type: *nf4
  double_quantization: *nf4
  lora_rank: {to: lora.rank, when: lora}
  lora_alpha: {to: lora.alpha, when: lora}
  lora_dropout: {to: lora.dropout, when: lora}
  lora_target: {to: lora.targets, kind: names, when: lora, values: {all: {}}}
  additional_target: {to: lora.also_train, kind: names, when: lora}
  use_rslora: {to: lora.use_rslora, when: lora}
  cutoff_len: data.max_seq_len
  max_samples: data.max_records
  default_system: data.system
  train_on_prompt: {when: sft, values: {"true": {data.train_on: all}, "false": {}}}
  mask_history: {when: sft, values: {"true": {data.train_on: last_turn}, "false": {}}}
  disable_shuffling: {values: {"true": {data.shuffle: false}, "false": {data.shuffle: true}}}
  early_stopping_steps: training.early_stopping_patience
  pure_bf16: {values: {"true": {training.master_weights: bf16, note: "hp rounds bf16 updates stochastically."}, "false": {}}}
  fp8: {values: {"true": {training.low_precision: fp8}, "false": {}}}
  use_muon: {values: {"true": {optimizer.name: muon}, "false": {}}}
  moe_aux_loss_coef:
    to: loss.moe_balance_weight
    when: sft
    note: It weighs DeepSeek-V3's balance loss, and not the model's own.
  pref_beta: {to: preference.beta, kind: number, when: dpo ipo orpo simpo kto}
  pref_ftx: {to: preference.sft_weight, kind: number, when: dpo ipo orpo simpo}
  dpo_label_smoothing: {to: preference.label_smoothing, kind: number, when: dpo}
  simpo_gamma: {to: preference.margin, kind: number, when: simpo}
  kto_chosen_weight: {to: preference.good_weight, kind: number, when: kto}
  kto_rejected_weight: {to: preference.bad_weight, kind: number, when: kto}
  ref_model: {to: preference.reference, when: dpo ipo kto}
  enable_torch_profiler: profiler.enable
  streaming: {values: {"true": {data.streaming: true}, "false": {}}}

rules: >
  dataset eval_dataset dataset_dir media_dir val_size mix_strategy interleave_probs template packing neat_packing
  adapter_name_or_path create_new_adapter loraplus_lr_ratio image_max_pixels freeze_trainable_layers
  freeze_trainable_modules freeze_extra_modules freeze_vision_tower freeze_multi_modal_projector
  freeze_language_model

unneeded:
  hp chooses its own attention and kernels, pads nothing, and never holds full logits.: >
    flash_attn use_unsloth enable_liger_kernel use_reentrant_gc use_v1_kernels upcast_layernorm
    upcast_lmhead_output use_fast_tokenizer ignore_pad_token_for_loss fp8_* offload_folder
    quantization_device_map use_kt kt_*
  hp tokenizes once on all cores, caches the tokens by content, and judges each column.: >
    preprocessing_* overwrite_cache data_shared_file_system buffer_size cache_dir
  With --nproc N, hp shards with FSDP, and watches for stalled ranks itself.: >
    ray_* master_addr master_port resources_per_worker placement_strategy use_mca use_hyper_parallel
    hyper_parallel_args
  Every step is logged to the run's folder, with tokens, memory and a report.: >
    plot_loss include_effective_tokens_per_second print_param_status eval_on_each_dataset profile* swanlab_*
  hp uploads nothing, and takes the Hub's token from HF_TOKEN.: hf_hub_token ms_hub_token om_hub_token
  hp grows the embedding where new tokens need it.: resize_vocab
  They are for inference or export, which the commands chat, eval and export do.: >
    infer_* vllm_* sglang_* export_* use_kv_cache do_sample temperature top_p top_k num_beams max_length
    max_new_tokens repetition_penalty length_penalty skip_special_tokens eval_num_beams generation_*
    sortish_sampler
  They belong to a method that is switched off.: >
    galore_* apollo_* badam_* oft_* module_dropout pissa_iter pissa_convert ppo_* reward_model* asft_alpha
    eaft_alpha loraplus_lr_embedding audio_sampling_rate

differs:
  hp tokenizes the data sets itself, and does not read this folder.: tokenized_path
  To score generated answers, set eval.metrics or run the eval command.: predict_with_generate compute_accuracy
  hp logs to metrics.jsonl, TensorBoard, W&B and Iceberg, and to no other service.: use_swanlab
  New tokens' rows start as the mean of the old ones.: init_special_tokens
  The model's chat template decides how tools and earlier reasoning are written.: tool_format preserve_thinking
  Media get the processor's own settings; data.processor and data.video_frames change them.: >
    image_min_pixels image_do_pan_and_scan crop_to_patches video_*
  The reference is held as its files are.: ref_model_quantization_bit

refused:
  "hp has plain LoRA and rsLoRA.\nRemove it.": use_dora pissa_init
  "hp has AdamW and Muon.\nRemove it; lora_rank or optim: adamw_8bit saves memory too.": >
    use_galore use_apollo use_badam use_adam_mini
  "hp has no such loss.\nRemove it.": use_dft_loss use_asft_loss use_eaft_loss pref_bco_weight ld_alpha
  "hp trains the model as its config describes it.\nRemove it, or change a copy of the model.": >
    rope_scaling shift_attn mixture_of_depths use_llama_pro
  "hp takes one folder for a model or an adapter.\nName that folder itself.": adapter_folder ref_model_adapters
  "hp reads a special token's text as that token, and takes new ones as a list.\nRemove it; add_special_tokens lists them.": >
    split_special_tokens new_special_tokens_config
  "hp reads no audio.\nRemove it.": use_audio_in_video

lists:
  # From the names in dataset_info.json to hp's.
  columns:
    {prompt: user, query: extra, response: assistant, history: history, messages: messages, system: system,
     tools: tools, images: images, videos: videos, chosen: chosen, rejected: rejected, kto_tag: label}
  tags:
    {role_tag: role, content_tag: content, user_tag: user, assistant_tag: assistant, system_tag: system,
     observation_tag: tool, function_tag: function}
  templates:
    reasoning: >
      aeva deepseekr1 ernie_vl gemma4 gemma4n glm4_5v glm4_7 glm4_moe glm4v glmz1 gpt_oss hy3 keye_vl kimi_vl mimo
      mimo_v2 mimo_vl minimax2 qwen3 qwen3_5 qwen3_6 qwen3_omni qwen3_vl seed_oss youtu
  # By the start of the template's name.
  pixels_a_token: {qwen2_vl: 784, qwen3_vl: 1024, qwen3_5: 1024}
