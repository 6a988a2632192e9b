"""All that your own analysis imports. docs/architecture.md has a recipe for a map and one for a table."""

from skysift.config.options import (
    Alpha,
    Bands,
    Option,
    Overwrite,
    SumBands,
    SumTime,
    choice,
    flag,
    number,
    whole,
)
from skysift.cube.contents import CubeArgument
from skysift.cube.selection import Cube, select
from skysift.engine.cube_passes import BlockData, CubePass, PositionsPass
from skysift.engine.grid import Block
from skysift.engine.passes import BlockOutput, Summary
from skysift.engine.plans import MapPlan
from skysift.engine.runners import Runner
from skysift.engine.targets import Output, analysis
from skysift.formats.tables.catalogues import as_table
from skysift.formats.tables.plans import At, PositionsPlan, TableOutput, TablePlan
from skysift.formats.tables.position_columns import pixel_places
from skysift.schema import Variable
from skysift.sky.lengths import Length, length
from skysift.sky.neighbours.choosing import for_discs
from skysift.sky.windows import with_margin

__all__ = [
    "Alpha",
    "At",
    "Bands",
    "Block",
    "BlockData",
    "BlockOutput",
    "Cube",
    "CubeArgument",
    "CubePass",
    "Length",
    "MapPlan",
    "Option",
    "Output",
    "Overwrite",
    "PositionsPass",
    "PositionsPlan",
    "Runner",
    "SumBands",
    "SumTime",
    "Summary",
    "TableOutput",
    "TablePlan",
    "Variable",
    "analysis",
    "as_table",
    "choice",
    "flag",
    "for_discs",
    "length",
    "number",
    "pixel_places",
    "select",
    "whole",
    "with_margin",
]
