# A small StyleGAN2 at 32 pixels
recipe: stylegan
steps: 8000
batch_size: 16
compile: false
eval_every: 500
log_every: 100
lr: 4.0e-3
mixing: 0
data:
  side: 32
network:
  base: 512
  widest: 96
  latent: 64
  style: 128
  mapping_layers: 2
r1:
  weight: 0.1
path_length:
  weight: 0
ema:
  half_life: 5000
  rampup: 0.05
eval:
  features: resnet18.a1_in1k
  side: 128
  count: 2000
