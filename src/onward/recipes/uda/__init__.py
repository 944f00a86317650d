"""Unsupervised Data Augmentation (arXiv 1904.12848): text classification from few labels and many texts."""
