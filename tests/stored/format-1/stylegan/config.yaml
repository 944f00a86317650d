recipe: stylegan
steps: 8
batch_size: 8
seed: 0
clip:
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
data:
  path: discs
  folder:
  limit:
  mirror: true
  side: 8
  channels: 3
  classes: auto
lr: 0.0001
mixing: 0.9
discriminator_steps: 1
network:
  version: 2
  base: 512
  widest: 6
  latent: 6
  style: 8
  mapping_layers: 2
  skips: true
  group: 4
  conditioning: ada
  label_layers: 2
  clamp:
r1:
  weight: 0.5
  every: 4
path_length:
  weight: 2.0
  every: 3
ada:
  target: 0.1
  strength: 0.5
  images: 200
growing:
  start:
  stable: 600000
  fade: 600000
  batch_factors:
  - 8
  - 4
  - 2
  - 1
  rate_factors:
  - 1.0
  - 1.0
  - 1.0
  - 1.0
  - 1.5
  - 2.0
  - 3.0
optimizer:
  betas:
  - 0.0
  - 0.99
  early_epsilon: false
ema:
  half_life: 5000.0
  rampup: 0.05
sample:
  count: 100
  seed: 0
  seeds: []
  classes: []
  kind: single
  truncation: 1.0
  truncated_styles: 8
  cut: 4
  frames: 8
eval:
  features:
  weights:
  side: 128
  count: 2000
  real: 50000
  path:
  folder:
  statistics:
  every:
