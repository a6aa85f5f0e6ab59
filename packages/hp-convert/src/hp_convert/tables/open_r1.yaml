# The recipes of open-r1, which runs on TRL 0.18. table.py describes the format.
name: open-r1
base: trl
sections: dataset_mixture
spellings: {val_size: dataset_mixture.test_split_size}

defaults:
  grpo:
    reward_funcs: [accuracy, format, tag_count]
    beta: 0.04
    loss_type: bnpo
    max_prompt_length: 512
    max_completion_length: 256

keys:
  system_prompt: {to: data.system, when: grpo dpo ipo simpo orpo kto distill}
  chat_template: model.chat_template
  wandb_project: wandb.project
  wandb_entity: wandb.entity

rules: >
  dataset_mixture.datasets dataset_mixture.test_split_size dataset_prompt_column code_eval_test_batch_size
  code_eval_scoring_mode code_provider ioi_provider

unneeded:
  Every step is logged to the run's folder, with tokens, memory and a report.: wandb_run_group wandb_log_unique_prompts
  hp uploads nothing, and takes the Hub's token from HF_TOKEN.: overwrite_hub_revision
  They set up rewards, and none that is listed takes them from this file.: >
    cosine_* repetition_n_grams repetition_max_penalty code_language parallel_code_exec_per_proc e2b_router_url
    morph_router_url max_completion_len soft_punish_cache

differs:
  hp uploads nothing; `hf upload NAME RUN/model` does.: push_to_hub_revision callbacks
  To score generated answers, set eval.metrics or run the eval command.: benchmarks
  hp draws its share of each data set with a seed of its own.: dataset_mixture.seed

refused:
  "this recipe filters a data set, and trains nothing.\nConvert one under sft or grpo.": >
    pass_rate_min pass_rate_max output_dataset_name dataset_start_index dataset_end_index dataset_split

lists:
  # Without a sign of its method, a file is taken for this one in hp-post-train.
  post_training: {method: grpo, note: "No key names the script, and this is taken for GRPO. For SFT, convert with hp-text-sft."}
  doubts: {}
  further_signs: {grpo: dataset_prompt_column max_completion_length reward_weights use_vllm, sft: max_length max_seq_length}
  # null stands for a function that open-r1 makes from the recipe's settings, so that no name imports it.
  rewards:
    accuracy: number_match
    format: open_r1.rewards:format_reward
    tag_count: open_r1.rewards:tag_count_reward
    reasoning_steps: open_r1.rewards:reasoning_steps_reward
    length: open_r1.rewards:len_reward
    code: open_r1.rewards:code_reward
    binary_code: open_r1.rewards:binary_code_reward
    ioi_code: open_r1.rewards:ioi_code_reward
    cf_code: open_r1.rewards:cf_code_reward
    code_format: null
    cosine: null
    repetition_penalty: null
    soft_overlong_punishment: null
  # A setting's default, and the rewards that take it.
  reward_settings:
    code_eval_test_batch_size: [1, ioi_code cf_code]
    code_eval_scoring_mode: [weighted_sum, cf_code]
    code_provider: [e2b, code binary_code]
    ioi_provider: [piston, ioi_code]
