"""A command's result as the data that it prints."""

import math
from typing import Any

from skysift.engine.summaries import summary_of
from skysift.schema import POSITION_COLUMNS

STRONGEST = 20
_SHOWN = (
    *("time", *POSITION_COLUMNS, "excess", "significance", "flux", "flux_err", "index", "extent", "flags"),
    *("match_name", "match_distance", "matched"),
)
_OF_FLARES = (*POSITION_COLUMNS, "time_min", "time_max", "epoch", "epochs", "counts", "model", "significance")


def summary_to_print(result: Any) -> dict[str, Any]:
    """That of a source table has its strongest rows too."""
    if not hasattr(result, "colnames"):
        return summary_of(result)
    wanted = _OF_FLARES if "span_min" in result.colnames else _SHOWN
    names = [name for name in wanted if name in result.colnames]
    strongest = [{name: row[name].item() for name in names} for row in result[:STRONGEST]]
    return {**summary_of(result), "strongest": strongest}


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
