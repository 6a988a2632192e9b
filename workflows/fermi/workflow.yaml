# Fermi-LAT: where do the counts disagree with a catalogue's model? skysift does not know the instrument's
# response, so these steps are left to the Fermitools. Repeat them when a weekly file is new or reissued:
#
#   gtselect    the event class, energy range and zenith angle
#   gtmktime    the good times, from the spacecraft file                  -> events/week_NNN.fits
#   gtbin       a CCUBE of all weeks, on the grid and bands that you want -> fermitools/ccube.fits
#   gtltcube    the livetime cube of the same weeks
#   gtexpcube2  the exposure cube                                         -> fermitools/exposure.fits
#   gtsrcmaps   the sources of your XML model, convolved with the PSF
#   gtmodel     their expected counts, with outtype=ccube                 -> fermitools/model.fits
#   gtpsf       the PSF by energy                                         -> fermitools/psf.fits
#
# The model must cover the same weeks as the counts. Nothing in the files says so, but `scan` warns when their
# totals differ grossly, and `fit` gives their ratio as model.norm.
ingest:
  counts: fermitools/ccube.fits
  model: fermitools/model.fits
  exposure: fermitools/exposure.fits
output: products
steps:
  - {name: fitted, run: fit, exclude: "|b|<5"}
  - {name: pixels, run: scan, input: fitted, sum_bands: true}
  - {name: structure, run: multiscale, input: fitted, sum_bands: true}
  - {name: ts, run: ts-map, input: fitted, psf: fermitools/psf.fits}
  - {name: sources, run: detect, input: fitted, psf: fermitools/psf.fits}
  - {name: ts-fits, run: export, input: ts}
  # Counts by week need no Fermitools beyond gtmktime, and a run sorts only the lists that have changed.
  - name: weeks
    run: bin
    events: events/week_*.fits
    like: fermitools/ccube.fits
    time_edges: 60000:60364:7MJD
