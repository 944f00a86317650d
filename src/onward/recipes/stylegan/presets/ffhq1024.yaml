# StyleGAN, grown from 8 to 1024 pixels, as GenForce trains it on FFHQ
extends: stylegan/ffhq256
data:
  side: 1024
