# Pyramid pooling with deep supervision on a dilated ResNet-50, with CSAIL's settings for ADE20K
recipe: segmentation
steps: 100000
batch_size: 16
eval_every: 5000
sync_batch_norm: true
data:
  classes: 150
  ignore: [0]
encoder:
  lr: 0.02
head:
  kind: ppm
  lr: 0.02
