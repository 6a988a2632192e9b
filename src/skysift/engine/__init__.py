"""The grid of blocks, the passes over it, and the targets that run them."""
