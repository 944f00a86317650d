# A small Split, Embed and Merge network, trained from scratch on your own tables: minutes on two CPU cores
recipe: tables
steps: 7000
batch_size: 3
clip: 1.0
eval_every: 1750
log_every: 250
lr: 4.0e-3
lr_warmup: 100
optimizer:
  kind: muon
  betas: [0.9, 0.98]
  weight_decay: 0.05
images:
  pixels: 600000
  bucket: [48, 96]
  bucket_positions: null
  shrink: 0.2
  contrast: 0.5
backbone:
  pretrained: null
  widths: [32, 48, 64]
  depths: [1, 1, 1]
  stride: 4
  norm: none
  pyramid: 32
splitter:
  kind: lines
  width: 64
  narrowest: 4
embedder:
  width: 64
  heads: 4
  level: 1
  convolutions: 2
  samples: 8
merger:
  width: 32
  reach: cell
loss:
  header: 0.2
  merge: 3
  classes: 0.3
