# The published unconditional CIFAR-10 model: a UNet of 56 million parameters, sampled in two steps
recipe: imm
steps: 400000
batch_size: 4096
precision: tf32
log_every: 100
eval_every: 5000
save_every: 5000
lr: 1.0e-4
optimizer:
  kind: radam
ema:
  half_life: 28390000  # a decay of 0.9999 at this batch size
  rampup: null
data:
  side: 32
  channels: 3
  classes: 0
  mirror: true
  augment: 0.12
network:
  kind: unet
  width: 128
  depth: 4
  dropout: 0.2
sample:
  steps: 2
  grid: published
eval:
  features: inception
  count: 50000
  every: 20000
