recipe: imm
steps: 8
batch_size: 8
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
data:
  path: discs
  folder:
  limit:
  mirror: true
  side: 8
  channels: 3
  classes: auto
  augment: 0.3
  vae:
  latent_mean:
  - 0.86488
  - -0.27787343
  - 0.21616915
  - 0.3738409
  latent_deviation:
  - 4.85503674
  - 5.31922414
  - 3.93725398
  - 3.9870003
lr: 0.0001
lr_warmup: 0
lr_decay: 0.6
optimizer:
  kind: muon
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.0
ema:
  half_life: 12800.0
  rampup: 0.05
method:
  schedule: fm
  sigma_data: 0.5
  t_min: 0.006
  t_max: 0.98
  parametrisation: identity
  time_embedding: identity
  time_scale: 10.0
  times: uniform
  log_eta_mean: -1.1
  log_eta_std: 2.0
  k: 12.0
  min_gap: 0.05
  group_size: 4
  a: 1.0
  b: 4.0
  bandwidth: 1.0
  label_dropout: 0.1
  half_target: false
network:
  kind: unet
  width: 4
  depth: 1
  patch: 2
  dropout: 0.2
  hidden: 256
  embedding: 64
  frequencies_in: 11
  frequencies_out: 18
  multipliers:
  - 1
  attention: []
  heads: 6
sample:
  sampler: pushforward
  steps: 4
  grid: uniform
  etas: []
  guidance: 1.0
  count: 100
  seed: 0
  seeds: []
  classes: []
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
