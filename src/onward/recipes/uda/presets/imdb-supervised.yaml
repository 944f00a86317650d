# BERT-base on the same 20 labels alone: the published baseline
extends: uda/imdb
steps: 3000
batch_size: 32
lr: 3.0e-5
method:
  supervised: true
