# StyleGAN2-ADA on CIFAR-10, class-conditional, with the paper's settings for it
extends: stylegan/ada
samples: 100000000
mixing: 0
data:
  side: 32
  classes: 10
  mirror: false
network:
  base: 32768
  mapping_layers: 2
  skips: false
  group: 32
r1:
  weight: 0.01
path_length:
  weight: 0
ema:
  half_life: 500000
  rampup: 0.05
