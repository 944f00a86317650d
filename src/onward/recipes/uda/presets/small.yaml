# UDA with a two-layer BERT, on your texts or on IMDb reviews with 500 labels: minutes on two CPU cores
recipe: uda
steps: 2000
batch_size: 8
clip: 1.0
eval_every: 500
lr: 2.0e-4
optimizer:
  kind: adamw
model:
  name: google/bert_uncased_L-2_H-128_A-2
data:
  max_length: 256
augment:
  rate: 0.3
method:
  ratio: 4
  temperature: 0.4
  confidence: 0.7
