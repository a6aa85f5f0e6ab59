# Train with: {app} train THIS_FILE.yaml
# Any key can be overridden on the command line, as in optimizer.lr=1e-4.
version: 1
output_dir: runs/my-model            # the same command again resumes from here

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct   # a name on the Hub, or a folder

data:
  source: train.jsonl                # a file, folder, glob, URL or table
  eval_fraction: 0.05                # held out for eval/loss

training:
  epochs: 1                          # or train_iters, or train_samples
  global_batch_size: 8               # records a step, on any number of ranks

optimizer:
  lr: 2.0e-5

lr_scheduler:
  name: cosine                       # linear, constant, wsd
  warmup_ratio: 0.03

checkpoint:
  every_minutes: 30
  export: true                       # or best: the lowest eval/loss
