"""Region files of ds9, CIAO and FITS, as masks and as lists of positions."""
