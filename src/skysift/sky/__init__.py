"""Where pixels lie on the sky: WCS images and HEALPix."""
