"""The block grid, passes, and the drivers that run them."""
