import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import skysift
from skysift import InputError


@pytest.mark.parametrize(
    ("header", "columns", "formula"),
    [
        ({}, {"energy": ([299, 300, 1099, 1100, 2299, 2300], "eV")}, None),
        ({}, {"ENERGY": ([1e-4, 4e-4, 1e-3, 2e-3, 2e-3, np.nan], "MEV")}, None),
        ({"TELESCOP": "XMM"}, {"PI": ([299, 300, 1099, 1100, 2299, 2300], "CHAN")}, None),
        ({}, {"PI": ([0, 1, 8, 9, 20, 21], "chan")}, "0.1*PI+0.25keV"),
        ({}, {"logE": [2, 2.5, 3, 3.1, 3.3, 4]}, "10**logE eV"),
        ({}, {"E": [0.1, 0.5, 1, 2, 2, 3]}, "E,keV"),
    ],
)
def test_bands_hold_their_lower_edge_in_any_unit(header, columns, formula, write, spot):
    assert spot(write(header, **columns), energy_edges="0.3,1.1,2.3keV", energy_column=formula) == [2, 2]


def test_channels_are_never_taken_for_energies(write, spot, table):
    with pytest.raises(InputError, match="PI has no unit of energy"):
        spot(events := write({"TELESCOP": "NuSTAR"}, PI=([1, 2, 2, 9], "chan")), energy_edges="1,3keV")
    assert spot(events, energy_edges="1,2,3") == [1, 2]

    bounds = table("EBOUNDS", CHANNEL=[1, 2, 3], E_MIN=([4, 6, 8], "keV"), E_MAX=([6, 8, 10], "keV"))
    assert spot(write(others=[bounds], PI=[1, 2, 2, 9]), energy_edges="4000,6000,99000eV") == [1, 2]


def test_edges_need_a_unit_where_the_events_have_one(write, spot):
    with pytest.raises(InputError, match="bands have no unit"):
        spot(write(ENERGY=([700], "eV")), energy_edges="0.5,2")


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8)), min_size=1, max_size=6))
def test_bands_may_overlap_or_leave_gaps(tmp_path_factory, table, bands):
    energy, time = np.random.default_rng(0).integers(0, 30, (2, 200))
    events = tmp_path_factory.mktemp("bands") / "events.fits"
    table("EVENTS", RA=energy + 9.0, DEC=energy * 1.0, ENERGY=energy, TIME=time).writeto(events)
    edges = [(low, low + width) for low, width in bands]
    inside = np.array([(energy >= low) & (energy < high) & (time < 25) for low, high in edges])

    cube = skysift.bin_events(events, nside=1, energy_edges=edges, time_edges="0,9,25s")

    assert cube.counts.sum(["time", "cell"]).values.tolist() == inside.sum(axis=1).tolist()
    assert cube.skysift.summary()["binned"] == inside.any(axis=0).sum()


def test_too_many_overlapping_bands_are_refused(write, spot):
    with pytest.raises(InputError, match="More than 32 bands"):
        spot(write(PI=[1]), energy_edges=[(0, high) for high in range(1, 40)])


def test_edges_that_differ_by_rounding_leave_no_gap_and_no_overlap(write, spot):
    events = write(ENERGY=([2.0000001, 3.0000001], "keV"))
    assert sum(spot(events, energy_edges="1-2,2.0000002-3.0000002,3-4keV")) == 2
