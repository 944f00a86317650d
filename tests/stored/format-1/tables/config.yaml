recipe: tables
steps: 8
batch_size: 3
seed: 0
clip: 1.0
precision: fp32
partial_weights: false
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
eval_every: 100
save_every: 5
save_minutes: 15.0
keep: 3
accept: []
lr: 1e-06
lr_last: 0.01
lr_warmup: 0
optimizer:
  kind: muon
  betas:
  - 0.9
  - 0.98
  weight_decay: 0.05
data:
  path: tables
  format: pubtabnet
  holdout:
  skip_bad: false
images:
  scale: 1.0
  pixels: 40000
  bucket:
  - 32
  - 48
  bucket_positions:
  shrink: 0.2
  contrast: 0.5
backbone:
  pretrained:
  weights:
  widths:
  - 4
  - 6
  depths:
  - 1
  - 1
  stride: 2
  norm: none
  pyramid: 4
splitter:
  kind: lines
  width: 6
  narrowest: 4
embedder:
  width: 8
  heads: 2
  level: 1
  convolutions: 2
  samples: 2
text:
  name:
  max_length: 32
  lr: 1e-05
merger:
  width: 6
  reach: cell
loss:
  split: 1.0
  header: 0.2
  merge: 3.0
  classes: 0.3
eval:
  path:
  beam: 2
  blanks: true
  overlays: 0
