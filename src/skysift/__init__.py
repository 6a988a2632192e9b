"""skysift finds where the photon counts of a sky survey disagree with a model.

Names are imported on first use, since the whole stack takes seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

from skysift.errors import DamageError, InputError, OptionError, OutputError, SkysiftError
from skysift.import_hook import after_import
from skysift.version import __version__

if TYPE_CHECKING:
    from skysift.analysis.background import background as background
    from skysift.analysis.detect import detect as detect
    from skysift.analysis.distribution import Distribution as Distribution
    from skysift.analysis.fitting import fit as fit
    from skysift.analysis.likelihood import nll as nll
    from skysift.analysis.moments import moments as moments
    from skysift.analysis.multiscale import multiscale as multiscale
    from skysift.analysis.scan import scan as scan
    from skysift.analysis.tails import log_pvalue as log_pvalue
    from skysift.analysis.tails import pvalue as pvalue
    from skysift.analysis.tails import skellam_log_pvalue as skellam_log_pvalue
    from skysift.analysis.tails import threshold as threshold
    from skysift.analysis.tails import to_sigma as to_sigma
    from skysift.analysis.ts_map import ts_map as ts_map
    from skysift.blocks.source import open_cube as open_cube
    from skysift.cluster.connecting import connect as connect
    from skysift.describing import info as info
    from skysift.formats.events.binning import bin_events as bin_events
    from skysift.formats.export import to_fits as to_fits
    from skysift.formats.ingest import read_fits as read_fits
    from skysift.pipeline.running import run_workflow as run_workflow
    from skysift.pipeline.submitting import submit_workflow as submit_workflow
    from skysift.report.page import make_report as make_report
    from skysift.simulation import simulate as simulate
    from skysift.store.verifying import verify as verify

_HOMES = {
    "background": "analysis.background",
    "bin_events": "formats.events.binning",
    "connect": "cluster.connecting",
    "detect": "analysis.detect",
    "Distribution": "analysis.distribution",
    "fit": "analysis.fitting",
    "info": "describing",
    "log_pvalue": "analysis.tails",
    "make_report": "report.page",
    "moments": "analysis.moments",
    "multiscale": "analysis.multiscale",
    "nll": "analysis.likelihood",
    "open_cube": "blocks.source",
    "pvalue": "analysis.tails",
    "read_fits": "formats.ingest",
    "run_workflow": "pipeline.running",
    "scan": "analysis.scan",
    "simulate": "simulation",
    "skellam_log_pvalue": "analysis.tails",
    "submit_workflow": "pipeline.submitting",
    "threshold": "analysis.tails",
    "to_fits": "formats.export",
    "to_sigma": "analysis.tails",
    "ts_map": "analysis.ts_map",
    "verify": "store.verifying",
}
__all__ = ["DamageError", "InputError", "OptionError", "OutputError", "SkysiftError", "__version__"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'skysift' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"skysift.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


after_import("xarray", "skysift.accessor")
