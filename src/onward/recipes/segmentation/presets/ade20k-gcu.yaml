# Graph Convolutional Units on a dilated ResNet-50, with the paper's settings for ADE20K
recipe: segmentation
epochs: 120
batch_size: 16
eval_every: 5000
sync_batch_norm: true
data:
  classes: 150
  ignore: [0]
images:
  crop: 505
  rotate: 10
  label_rate: 1
