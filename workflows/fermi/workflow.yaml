# Fermi-LAT: where do the counts disagree with a catalogue's model? skysift does not know the instrument's
# response, so these steps are left to the Fermitools. Repeat them when a weekly file is new or reissued:
#
#   gtselect    the event class, energy range and zenith angle
#   gtmktime    the good times, from the spacecraft file                  -> events/week_NNN.fits
#   gtbin       a CCUBE of all weeks, on the grid and bands that you want -> fermitools/ccube.fits
#   gtltcube    the livetime cube of the same weeks
#   gtexpcube2  the exposure cube                                         -> fermitools/expcube.fits
#   gtsrcmaps   the sources of your XML model, convolved with the PSF
#   gtmodel     their expected counts, as an image or a cube              -> fermitools/model.fits
#   gtpsf       the PSF by energy                                         -> fermitools/psf.fits
#
# The model must cover the same weeks as the counts. Nothing in the files says so, but `scan` warns when their
# totals differ grossly, and `fit` gives their ratio as model.norm.
#
# The exposure cube has a grid and energies of its own. `resample` brings it to those of the counts, so sources
# get fluxes in photons per cm² and second.
#
# By default gtmodel writes one image for all bands, so every step sums them. With outtype=ccube you may drop
# sum_bands from `fitted`, `ts` and `sources`, which then use each band's own model and PSF.
ingest:
  counts: fermitools/ccube.fits
  model: fermitools/model.fits
  exposure: fermitools/expcube.fits
  resample: true
output: products
steps:
  - {name: fitted, run: fit, exclude: "|b|<5", sum_bands: true}
  - {name: pixels, run: scan, input: fitted, sum_bands: true}
  - {name: structure, run: multiscale, input: fitted, sum_bands: true}
  - {name: ts, run: ts-map, input: fitted, psf: fermitools/psf.fits, sum_bands: true}
  - {name: sources, run: detect, input: fitted, psf: fermitools/psf.fits, sum_bands: true}
  - {name: ts-fits, run: export, input: ts}
  # Counts by week need no Fermitools beyond gtmktime, and a run sorts only the lists that have changed.
  # These edges are the mission's first year. Set them to cover your weeks.
  - name: weeks
    run: bin
    events: events/week_*.fits
    like: fermitools/ccube.fits
    time_edges: 54682:55046:7MJD
