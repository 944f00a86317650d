recipe: imm
steps: 12
batch_size: 8
seed: 0
clip: 1.0
precision: fp32
sync_batch_norm: false
sync_every:
block_momentum:
micro_batch:
workers:
compile: auto
deterministic: false
device: cpu
threads:
recompute: false
shard: false
backend: auto
timeout: 300.0
log_every: 4
eval_every: 500
save_every: 5
save_minutes: 15.0
keep: 3
accept: []
lr: 0.005
lr_warmup: 2
lr_decay: 1.0
optimizer:
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.0
ema:
  half_life: 12800.0
  rampup: 0.05
data:
  path:
  side: 28
  channels: 1
  classes: 10
method:
  schedule: fm
  sigma_data: 0.5
  t_min: 0.006
  t_max: 0.98
  parametrisation: identity
  time_embedding: identity
  times: lognormal
  log_eta_mean: 1.3
  log_eta_std: 1.0
  k: 12.0
  min_gap: 0.04
  group_size: 4
  a: 0.5
  b: 4.0
  bandwidth: 1.0
  label_dropout: 0.1
network:
  width: 4
  hidden: 4
  depth: 1
  embedding: 2
  frequencies_in: 2
  frequencies_out: 3
  dropout: 0.15
sample:
  sampler: pushforward
  steps: 2
  grid: uniform
  etas: []
  guidance: 1.3
  count: 100
  seed: 0
  classes: []
eval:
  count: 20
