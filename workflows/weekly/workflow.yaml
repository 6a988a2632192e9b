# A survey that gets a map of counts and one of exposure each week, and wants a list of flares.
#     python observe.py 8 && skysift run workflow.yaml
#     python observe.py 9 && skysift run workflow.yaml    # a source flares in week 9
ingest:
  counts: data/counts_*.fits
  exposure: data/exposure_*.fits
  stack: time
output: products
keep: 3
steps:
  # Each week's model comes from the other weeks, so steady sources are in it and flares are not.
  - {name: steady, run: background, over: time, radius: 0.6deg}
  - {name: pixels, run: scan, input: steady, radius: 0.4deg}
  - {name: flares, run: detect, input: steady, radius: 0.4deg, correction: bonferroni, alpha: 0.01}
