recipe: uda
steps: 12
batch_size: 6
seed: 0
clip: 1.0
precision: fp32
sync_batch_norm: false
sync_every:
block_momentum:
micro_batch:
workers:
compile: false
deterministic: false
device: cpu
threads:
recompute: false
shard: false
backend: auto
timeout: 300.0
log_every: 4
eval_every: 6
save_every: 5
save_minutes: 15.0
keep: 1
accept: []
lr: 0.003
embedding_lr:
lr_warmup_share: 0.1
optimizer:
  kind: bert_adam
  weight_decay: 0.01
model:
  name: encoder
  pretrained: true
  dropout:
data:
  text:
  pair:
  label:
  augmented:
  augmented_pair:
  clean: true
  path: reviews.csv
  unlabelled:
  classes: []
  no_label: []
  labels:
  holdout:
  min_characters: 0
  max_length: 16
  keep: tail
augment:
  method: auto
  rate: 0.4
  path:
method:
  supervised: false
  ratio: 2
  weight: 1.0
  tsa: exp
  temperature: 0.6
  confidence: 0.52
eval:
  validation:
  test:
  batch_size: 64
