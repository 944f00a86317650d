# A small UNet at 32 pixels, with Muon, for your own images: minutes on two CPU cores
recipe: imm
steps: 6000
batch_size: 32
clip: 1.0
lr: 7.0e-3
lr_warmup: 50
lr_decay: 0.6
optimizer:
  kind: muon
  betas: [0.9, 0.99]
ema:
  half_life: 12800
data:
  side: 32
  channels: 3
  classes: auto
  mirror: true
network:
  kind: unet
  width: 32
  multipliers: [1, 2, 2]
  attention: []
  depth: 1
  patch: 2
  dropout: 0
method:
  parametrisation: identity
  time_scale: 10
  t_max: 0.98
  k: 12
  min_gap: 0.05
sample:
  steps: 4
eval:
  features: resnet18.a1_in1k
  side: 128
