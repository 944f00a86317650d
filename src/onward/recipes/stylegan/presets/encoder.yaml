# An encoder that inverts a trained generator, as GenForce trains it: give generator=RUN or a weight file
recipe: stylegan.inversion
samples: 14000000
batch_size: 96
precision: tf32
sync_batch_norm: true
space: y
