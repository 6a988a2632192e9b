# Overlapping tiles with no model: each gets one from its own counts, and their sources merge into one table.
#     python observe.py && skysift run workflow.yaml
tiles: data/*.fits
ingest:
  counts: "{tile}"
output: products
cluster: laptop  # or a profile's file: all tiles share the one cluster
steps:
  - {name: model, run: background, radius: 15arcmin}
  - {name: sources, run: detect, input: model, radius: 1.5arcmin, alpha: 1e-9}
