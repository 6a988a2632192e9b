"""skysift finds where the photon counts of a sky survey disagree with a model.

Names are imported on first use, since the whole stack takes seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

from skysift.errors import DamageError, InputError, OptionError, OutputError, SkysiftError
from skysift.import_hook import after_import
from skysift.version import __version__

if TYPE_CHECKING:
    from skysift.analysis.scan import scan as scan
    from skysift.analysis.tails import log_pvalue as log_pvalue
    from skysift.analysis.tails import pvalue as pvalue
    from skysift.analysis.tails import threshold as threshold
    from skysift.blocks.source import open_cube as open_cube
    from skysift.describing import info as info
    from skysift.simulation import simulate as simulate
    from skysift.store.verifying import verify as verify

_HOMES = {
    "info": "describing",
    "log_pvalue": "analysis.tails",
    "connect": "cluster.connecting",
    "Distribution": "analysis.distribution",
    "bin_events": "formats.events.binning",
    "fit": "analysis.fitting",
    "nll": "analysis.likelihood",
    "read_fits": "formats.ingest",
    "to_fits": "formats.export",
    "moments": "analysis.moments",
    "open_cube": "blocks.source",
    "pvalue": "analysis.tails",
    "scan": "analysis.scan",
    "simulate": "simulation",
    "threshold": "analysis.tails",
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
