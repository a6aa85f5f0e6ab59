# Train with: {app} train THIS_FILE.yaml
# Any key can be overridden on the command line, as in preference.beta=0.05.
version: 1
output_dir: runs/my-model            # the same command again resumes from here
method: auto                         # dpo for pairs, kto for labels; or ipo, simpo, orpo, distill, grpo

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct   # a name on the Hub, a folder, or an adapter

data:
  source: train.jsonl                # prompt, chosen and rejected; or answers with a label
  # eval_fraction: 0.1               # the share to hold out; 0 is none

# To distil a larger model on any file of answers:
# distill: {teacher: HuggingFaceTB/SmolLM2-360M-Instruct}
# To learn from rewards:
# grpo: {rewards: [number_match], group_size: 8}

# A run chooses these from the data and the model, and prints them. A key that you set is obeyed.
# training: {epochs: 1}              # or train_iters, or train_samples
# optimizer: {lr: 1.0e-6}
# checkpoint: {export: true}         # the last step, and not the best
