# Split, Embed and Merge on a ResNet-34, with the authors' settings, for PubTabNet
recipe: tables
epochs: 20
