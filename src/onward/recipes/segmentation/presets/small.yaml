# Graph Convolutional Units on three stages of a pretrained ResNet-18, for your own masks: minutes on two CPU cores
recipe: segmentation
steps: 1800
batch_size: 8
eval_every: 600
compile: false  # on a CPU the compiled step is slower
lr_warmup: 30
optimizer:
  kind: adamw
  weight_decay: 0.01
images:
  sizes: [240, 270, 300, 330, 360]
  max_size: 640
  crop: 128
  label_rate: 2
encoder:
  name: resnet18.a1_in1k
  drop_stages: 1
  lr: 1.5e-3
head:
  width: 96
  vertex_width: 64
  lr: 3.0e-3
loss:
  balance: 0.4
