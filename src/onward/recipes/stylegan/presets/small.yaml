# A small StyleGAN2 at 32 pixels, for your own images: minutes on two CPU cores
recipe: stylegan
steps: 20000
batch_size: 8
eval_every: 2000
log_every: 100
lr: 0.01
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
  weight: 0.5
path_length:
  weight: 0
ema:
  half_life: 5000
  rampup: 0.05
eval:
  features: resnet18.a1_in1k
  side: 128
  count: 2000
