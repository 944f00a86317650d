# The published ImageNet model at 256 pixels: a DiT-XL/2 of 677 million parameters on a VAE's latents
recipe: imm
steps: 1200000
batch_size: 4096
precision: fp16
log_every: 100
eval_every: 5000
save_every: 5000
lr: 1.0e-4
ema:
  half_life: 28390000  # a decay of 0.9999 at this batch size
  rampup: null
data:
  side: 256
  channels: 3
  classes: 1000
  vae: stabilityai/sd-vae-ft-ema
network:
  kind: dit
  size: XL
  patch: 2
  dropout: 0
method:
  parametrisation: euler_fm
  time_embedding: stride
  t_min: 0
  a: 2
  k: 12
  min_gap: 1.0e-4
  half_target: true
sample:
  steps: 8
  grid: published
  guidance: 1.5
eval:
  features: inception
  count: 50000
  every: 50000
