"""Semantic segmentation with Graph Convolutional Units (Li and Gupta, NeurIPS 2018), and two heads to compare with."""
