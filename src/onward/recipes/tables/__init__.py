"""Table structure recognition by Split, Embed and Merge (Zhang, Zhang, Du and Wang, arXiv 2107.05214)."""
