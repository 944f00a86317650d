# StyleGAN, grown from 8 to 256 pixels, as GenForce trains it on FFHQ
recipe: stylegan
samples: 25000000
batch_size: 32
precision: tf32
eval_every: 2500
save_every: 5000
lr: 1.0e-3
optimizer:
  early_epsilon: true
network:
  version: 1
  base: 16384
  conditioning: genforce
growing:
  start: 8
r1:
  every: 1
path_length:
  weight: 0
eval:
  every: 25000
