# StyleGAN2 at 256 pixels as GenForce trains it on FFHQ: R1 at every step, no path length, no augmentation
extends: stylegan/ffhq256
network:
  version: 2
  base: 32768
growing:
  start: null
