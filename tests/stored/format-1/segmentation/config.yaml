recipe: segmentation
steps: 8
batch_size: 4
seed: 0
clip:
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
log_every: 2
eval_every: 8
save_every: 5
save_minutes: 15.0
keep: 1
accept: []
lr_power: 0.9
lr_warmup: 0
optimizer:
  kind: sgd
  momentum: 0.0
  weight_decay: 0.01
data:
  path: data
  train:
  classes:
  table:
  ignore:
  threshold:
  holdout:
  skip_bad: false
images:
  sizes:
  - 40
  - 48
  max_size: 640
  crop:
  flip: true
  rotate: 0.0
  padding: 8
  label_rate: 2
encoder:
  name: test_resnet
  pretrained: false
  weights:
  normalisation: own
  stride: 8
  drop_stages: 3
  lr: 0.0015
head:
  kind: gcu
  width: 8
  dropout: 0.1
  vertices:
  - 2
  - 3
  vertex_width: 4
  vertex_norm: true
  kmeans_images: 4
  weights:
  lr: 0.003
batch_norm:
  frozen: false
  momentum: 0.1
loss:
  auxiliary: 0.4
  balance: 0.4
eval:
  validation:
  size:
  sizes: []
  overlays: 0
