"""Point sources: the TS map, and the search that lists them."""
