# Inductive Moment Matching on 5,000 MNIST digits: two-step samples after under three minutes on two CPU cores
recipe: imm
steps: 3000
batch_size: 256
clip: 1.0
eval_every: 500
lr: 5.0e-3
lr_warmup: 250  # with a shorter warm-up or a higher t_max, the samples can saturate for good
lr_decay: 1.0
optimizer:
  betas: [0.9, 0.99]
ema:
  half_life: 12800
method:
  parametrisation: identity
  t_max: 0.98
  times: lognormal
  log_eta_mean: 1.3
  log_eta_std: 1.0
  k: 12
  min_gap: 0.04
  a: 0.5
sample:
  steps: 2
  guidance: 1.3
