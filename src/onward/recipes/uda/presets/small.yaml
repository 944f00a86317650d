# UDA with a two-layer BERT, on your texts or on IMDb reviews with 500 labels: under ten minutes on two CPU cores
recipe: uda
steps: 4000
batch_size: 8
clip: 1.0
compile: false  # on a CPU it would cost a minute and gain nothing
lr: 1.0e-4
optimizer:
  kind: adamw
model:
  name: google/bert_uncased_L-2_H-128_A-2
augment:
  rate: 0.4
method:
  ratio: 4
  tsa: exp
  temperature: 0.6
  confidence: null
