"""What recipes that draw images share: their data, the warp of their augmentations, and their scores."""
