"""The files that astronomers have: FITS images, HEALPix tables, event lists and .npy."""
