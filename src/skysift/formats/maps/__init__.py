"""Maps as instruments write them: FITS images and cubes, HEALPix tables, .npy arrays and PSFs."""
