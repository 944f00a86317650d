# Split, Embed and Merge on a ResNet-34, with the authors' settings, for SciTSR
recipe: tables
epochs: 20
data:
  format: scitsr
