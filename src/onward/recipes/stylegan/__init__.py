"""StyleGAN (arXiv 1812.04948), StyleGAN2 (1912.04958) with ADA (2006.06676), and an encoder (2007.10379)."""
