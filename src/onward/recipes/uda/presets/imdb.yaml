# UDA with BERT-base and 20 labels, with the published settings for IMDb
recipe: uda
steps: 10000
batch_size: 8
clip: 1.0
lr: 2.0e-5
data:
  labels: 20
  min_characters: 500
