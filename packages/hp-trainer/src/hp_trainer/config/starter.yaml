# Train with: {app} train THIS_FILE.yaml
# Any key can be overridden on the command line, as in optimizer.lr=1e-4.
version: 1
output_dir: runs/my-model            # the same command again resumes from here

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct   # a name on the Hub, or a folder

data:
  source: train.jsonl                # a file, folder, glob, URL or table
  # eval_fraction: 0.1               # the share to hold out; 0 is none

# A run chooses these from the data and the model, and prints them. A key that you set is obeyed.
# training: {epochs: 3}              # or train_iters, or train_samples
# optimizer: {lr: 1.0e-4}
# checkpoint: {export: true}         # the last step, and not the best

# To train an adapter, in less memory:
# lora: {rank: 16}
