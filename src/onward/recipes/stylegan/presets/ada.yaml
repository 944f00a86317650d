# StyleGAN2-ADA at 256 pixels, the paper's setting for a few thousand images
recipe: stylegan
samples: 25000000
batch_size: 64
precision: bf16
eval_every: 2500
save_every: 2500
lr: 2.5e-3
network:
  base: 16384
  group: 8
  clamp: 256
r1:
  weight: 1
ada:
  target: 0.6
ema:
  half_life: 20000
eval:
  every: 12500
