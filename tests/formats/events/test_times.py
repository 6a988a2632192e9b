from datetime import datetime

import numpy as np
import pytest
from astropy.io import fits
from astropy.time import Time

import skysift
from skysift import InputError, OptionError, read_fits
from skysift.formats.fits.clocks import time_edges

CLOCKS = [
    {"MJDREF": 55000.0, "TIMESYS": "TT"},
    {"MJDREFI": 51910, "MJDREFF": 7.428703703703703e-4, "TIMESYS": "TT", "TIMEZERO": -7.0},
    {"MJDREFI": 44244, "MJDREFF": 0, "TIMESYS": "TAI"},
    {"MJDREF": 53000.0, "TIMESYS": "UTC", "TIMEZERI": 1000, "TIMEZERF": 0.5},
    {"JDREF": 2455000.5, "TIMEUNIT": "d", "TIMEZERO": 0.25},
]
NOON = Time(56000.5, format="mjd", scale="tt")


def on_clock(header, seconds):
    """By astropy: the values of moments that are some seconds after NOON."""
    mjd = header.get("MJDREF") or header.get("MJDREFI") or header["JDREF"] - 2400000.5
    start = Time(mjd, header.get("MJDREFF", 0), format="mjd", scale=header.get("TIMESYS", "TT").lower())
    zero = sum(header.get(key, 0) for key in ("TIMEZERO", "TIMEZERI", "TIMEZERF"))
    return ((NOON - start.tt).sec + np.array(seconds)) / (86400 if "TIMEUNIT" in header else 1) - zero


@pytest.mark.parametrize("edges", ["55999.5,56000.5,56001.5MJD", "55999.5:56001.5:1 mjd"])
def test_files_on_different_clocks_share_epochs(edges, write, spot):
    files = [write(clock, TIME=on_clock(clock, [-0.01, 0.01, 86399.9, 86400.1])) for clock in CLOCKS]
    assert spot(files, time_edges=edges) == [5, 10]


def test_dates_are_utc(write, spot):
    events = write(CLOCKS[0], TIME=on_clock(CLOCKS[0], [-0.01, 0.01, 0.02]))
    assert spot(events, time_edges=f"2012-01-01,{NOON.utc.isot},2013-01-01") == [1, 2]


@pytest.mark.parametrize(
    "edges",
    [
        "2008-08-04 12:00:00,2008-08-05 12:00:00",
        "2008-08-04 12:00 2008-08-05 12:00",
        ["2008-08-04 12:00", "2008-08-05 12:00"],
        [datetime(2008, 8, 4, 12), datetime(2008, 8, 5, 12)],
        [Time("2008-08-04 12:01:05.184", scale="tt"), Time("2008-08-05 12:00:33", scale="tai")],
    ],
)
def test_dates_in_other_spellings(edges):
    epochs = time_edges(edges)
    assert [*epochs.low, *epochs.high] == pytest.approx(np.add([54682.5, 54683.5], 65.184 / 86400), abs=1e-9)


@pytest.mark.parametrize("clock", CLOCKS)
def test_maps_are_dated_as_events_are(clock, tmp_path):
    for day in (0, 1):
        start, stop = on_clock(clock, [86400 * day, 86400 * (day + 1)])
        cards = fits.Header(clock | {"TSTART": start, "TSTOP": stop})
        fits.writeto(tmp_path / f"day{day}.fits", np.ones((2, 2), "i2"), cards)
    cube = read_fits(counts=tmp_path / "day*.fits", stack="time")
    assert cube.time_min.values == pytest.approx([NOON.mjd, NOON.mjd + 1], abs=1e-9)


def test_a_scales_realisation_is_ignored_and_an_unknown_scale_refused(write, spot, tmp_path):
    def counts(scale):
        events = write({"MJDREF": 58000.0, "TIMESYS": scale}, TIME=[10.0])
        return spot(events, time_edges="2017-09-04T00:00:00,2017-09-04T00:00:20")

    assert (counts("UTC(NIST)"), counts("TT(TAI)")) == ([1], [0])
    with pytest.raises(InputError, match="TIMESYS is 'TCB'"):
        counts("TCB")
    cards = fits.Header({"MJDREF": 58000.0, "TIMESYS": "LOCAL", "TSTART": 0, "TSTOP": 1})
    fits.writeto(tmp_path / "map.fits", np.ones((2, 2), "i2"), cards)
    assert read_fits(tmp_path / "map.fits").counts.sum() == 4  # whose times go unused


def test_seconds_need_one_clock_and_dates_need_a_reference(write, spot):
    assert spot(write({"TIMEZERO": 10}, TIME=[-1, 1, 14, 15]), time_edges="0:25:10s") == [1, 1, 1]
    with pytest.raises(InputError, match="same seconds are different times"):
        spot([write(clock, TIME=[1.0]) for clock in CLOCKS[:2]], time_edges="0,10s")
    with pytest.raises(InputError, match="no MJDREF"):
        spot(write(TIME=[1.0]), time_edges="55000,56000MJD")


@pytest.mark.parametrize(
    "edges", ["1,2,3", "2,1s", "1s,2MJD", "0:1e9:1s", "0:1:0s", "5MJD", "2020-13-01,2021-01-01"]
)
def test_unclear_time_edges_are_refused(edges, write, spot):
    with pytest.raises(OptionError, match="time_edges must be"):
        spot(write(TIME=[1.0]), time_edges=edges)


@pytest.mark.parametrize("clock", CLOCKS[1:])
def test_good_times_on_another_clock(clock, write, spot, table, tmp_path):
    start, stop = on_clock(clock, [[50, 0, 5], [60, 10, 20]])  # unsorted, and two overlap
    table("STDGTI", clock, START=start, STOP=stop).writeto(tmp_path / "gti.fits")
    events = write(CLOCKS[0], TIME=on_clock(CLOCKS[0], [-0.01, 0.01, 7, 19.99, 20.01, 55, 60.01]))
    assert spot(events, gti=tmp_path / "gti.fits") == 4


def test_own_good_times_include_both_ends_and_apply_only_on_request(write, spot, table, tmp_path):
    events = write(
        {"TIMEZERO": 0.3}, [table("GTI", START=[1.0, 5], STOP=[2.0, 5])], TIME=[0.9, 1, 2, 2.1, 5, np.nan]
    )
    for i, (start, stop) in enumerate([(0.0, 1.5), (4.0, 9.0)]):
        table("GTI", START=[start], STOP=[stop]).writeto(tmp_path / f"gti{i}.fits")

    assert (spot(events), spot(events, gti="own"), spot(events, gti=True)) == (6, 3, 3)
    assert spot(events, gti=["own", tmp_path / "gti*.fits"]) == 2
    assert spot(write(others=[table("GTI", START=np.empty(0), STOP=np.empty(0))], TIME=[1.0]), gti="own") == 0


SUBSPACE = {"DSTYP1": "CCDNR", "DSVAL1": "3", "2DSVAL1": "7:7", "DSTYP2": "TIME", "DSVAL2": "TABLE"}


@pytest.mark.parametrize(
    ("column", "header", "tables"),
    [
        ("ccd_id", {}, [("GTI", {"CCD_ID": 3}), ("GTI", {"CCD_ID": 7})]),
        ("CCDNR", {}, [("STDGTI03", {}), ("STDGTI07", {})]),
        ("TM_NR", {}, [("GTI3", {}), ("GTI7", {}), ("FLAREGTI3", {})]),
        (
            "CCDNR",
            SUBSPACE | {"DSREF2": ":GTI00004", "2DSREF2": ":GTI00104"},
            [("GTI00004", {}), ("GTI00104", {})],
        ),
        (
            "CCDNR",
            SUBSPACE | {"DSREF2": ":GTI1", "2DSREF2": ":GTI2"},
            [("GTI", {"EXTVER": 1}), ("GTI", {"EXTVER": 2})],
        ),
    ],
)
def test_each_chip_has_its_own_good_times(column, header, tables, write, spot, table):
    others = [
        table(name, cards, START=[10.0 * i], STOP=[10.0 * i + 5]) for i, (name, cards) in enumerate(tables)
    ]
    columns = {"TIME": [1, 11, 21, 1, 11, 1], column: [3, 3, 3, 7, 7, 5], "PI": np.arange(6)}
    events = write(header, others, **columns)
    for gti in ("own", events):
        assert spot(events, gti=gti, energy_edges=np.arange(7)) == [1, 0, 0, 0, 1, 0]


def test_good_times_that_cannot_be_used_are_refused(write, spot, table):
    two = [table(name, START=[0.0], STOP=[stop]) for name, stop in (("GTI_A", 5.0), ("GTI_B", 9.0))]
    with pytest.raises(InputError, match="several tables of good times"):
        spot(events := write(others=two, TIME=[1, 7]), gti="own")
    assert spot(events, gti=f"{events}[gti_a]") == 1
    with pytest.raises(InputError, match="no table of good times"):
        spot(write(others=[fits.ImageHDU()], TIME=[1]), gti="own")
    with pytest.raises(InputError, match="row 1 runs from 5"):
        spot(write(others=[table("GTI", START=[5.0], STOP=[1.0])], TIME=[1]), gti="own")


def test_flare_times_apply_to_each_camera(write, spot, table, tmp_path):
    tables = [table(f"GTI{n}", START=[0.0], STOP=[20.0]) for n in (1, 2)]
    flares = [table(f"FLAREGTI{n}", START=[10.0 * n - 10], STOP=[10.0 * n]) for n in (1, 2)]
    events = write(others=tables + flares, TIME=[5, 15, 5, 15], TM_NR=[1, 1, 2, 2], PI=np.arange(4))
    fits.HDUList([fits.PrimaryHDU(), *flares]).writeto(apart := tmp_path / "flares.fits")
    for hdu in flares:
        hdu.writeto(tmp_path / f"camera{hdu.name[-1]}.fits")

    def kept(gti):
        return spot(events, gti=gti, energy_edges=np.arange(5))

    by_name = [f"{events}[FLAREGTI{n}]" for n in (1, 2)]
    for gti in ("own[FLAREGTI]", f"{events}[flaregti]", by_name, apart, tmp_path / "camera*.fits"):
        assert kept(gti) == [1, 0, 0, 1]
    assert kept(["own", "own[FLAREGTI]"]) == [1, 0, 0, 1]
    assert kept(["own[FLAREGTI1]", "own[FLAREGTI2]"]) == [1, 0, 0, 1]
    assert kept("own") == [1, 1, 1, 1]
    assert kept(by_name[0]) == [1, 0, 1, 0]  # a table that is named alone serves all events


def test_flare_times_of_seven_cameras(shared):
    events = shared / "cases/erosita-flaregti.fits.gz"
    for gti, total in [
        ("own", 2873),
        ("own[FLAREGTI]", 1445),
        ([f"{events}[FLAREGTI{n}]" for n in range(1, 8)], 1445),
    ]:
        assert skysift.bin_events(events, nside=1, gti=gti).counts.sum() == total


@pytest.mark.parametrize("options", [{"gti": "own"}, {"time_edges": "1000,2000s"}])
def test_a_list_whose_own_good_times_miss_it_is_refused(options, write, spot, table):
    good = [table("GTI", {"TIMEZERO": 0}, START=[1000.0], STOP=[1100.0])]
    sound = write(others=good, TIME=[1001.0, 1002])
    doubled = write({"TIMEZERO": 1000}, good, name="doubled.fits", TIME=[1001.0, 1002])

    with pytest.raises(InputError, match=r"None of the 2 events of .*doubled\.fits.* TIMEZERO"):
        spot([sound, doubled], **options)
    assert spot([sound, doubled]) == 4
    assert np.sum(spot([sound, write(others=good, TIME=np.empty(0))], **options)) == 2
    assert np.sum(spot(sound, where="TIME<0", **options)) == 0


def test_a_list_is_judged_whole_however_it_is_split(write, spot, table, monkeypatch):
    monkeypatch.setattr("skysift.formats.events.sorting.SMALLEST_PART", 10_000)
    events = write(others=[table("GTI", START=[1990.0], STOP=[3000.0])], TIME=np.arange(2000.0))
    assert spot(events, gti="own") == 10


def test_a_list_without_good_time_is_named(write, table):
    sound = write(others=[table("GTI", START=[0.0], STOP=[2.0])], TIME=[1.0])
    dead = write(others=[table("GTI", START=np.empty(0), STOP=np.empty(0))], name="dead.fits", TIME=[1.0])
    (warning,) = skysift.bin_events([sound, dead], nside=1, gti="own").skysift.summary()["warnings"]
    assert "dead.fits are empty" in warning


@pytest.mark.parametrize(("stamp", "first"), [(0, 0.0), (0.5, 2.0), (1, 4.0)])
@pytest.mark.parametrize(("unit", "second"), [("s", 1), ("d", 1 / 86400)])
def test_an_event_is_in_the_middle_of_its_frame(stamp, first, unit, second, write, spot, table):
    header = {"TIMEPIXR": stamp, "TIMEDEL": 4 * second, "TIMEUNIT": unit}
    good = table("GTI", header, START=[5 * second], STOP=[11 * second])
    events = write(header, [good], TIME=(first + 4 * np.arange(4)) * second)  # frames from 0 to 16 s

    assert spot(events, time_edges="1,3,5,7,9s") == [1, 0, 1, 0]
    assert spot(events, gti="own", time_edges="0:16:4s") == [0, 1, 1, 0]


def test_a_stamp_outside_its_frame_is_refused(write, spot):
    with pytest.raises(InputError, match="TIMEPIXR is 2"):
        spot(write({"TIMEPIXR": 2, "TIMEDEL": 1}, TIME=[1.0]), time_edges="0,9s")


ROSAT = {"MJDREFI": 48043, "MJDREFF": 0.879745370370074, "TIMESYS": "scc"}


@pytest.mark.parametrize("cards", [{}, ROSAT, {"MJDREFI": 48043, "MJDREFF": ROSAT["MJDREFF"]}])
@pytest.mark.parametrize("scale", ["scc", "UTC"])
def test_own_good_times_share_the_scale_of_their_list(scale, cards, write, spot, table):
    cards = cards | {"TIMESYS": scale} if "TIMESYS" in cards else cards
    events = write(ROSAT | {"TIMESYS": scale}, [table("STDGTI", cards, START=[1.0], STOP=[2.0])], TIME=[1, 3])
    assert spot(events, gti="own") == 1


def test_a_spacecraft_clock_is_related_only_to_itself(write, spot, table, tmp_path):
    events, on_tt = write(ROSAT, TIME=[1.0, 3]), ROSAT | {"TIMESYS": "TT"}
    table("GTI", ROSAT, START=[0.0], STOP=[2.0]).writeto(tmp_path / "scc.fits")
    table("GTI", on_tt, START=[0.0], STOP=[2.0]).writeto(tmp_path / "tt.fits")

    assert spot(events, gti=tmp_path / "scc.fits", time_edges="0,2,4s") == [1, 0]
    for options in ({"gti": tmp_path / "tt.fits"}, {"time_edges": "48000,49000MJD"}):
        with pytest.raises(InputError, match=rf"{events.name}\[EVENTS\]: TIMESYS is 'scc'"):
            spot(events, **options)
    with pytest.raises(InputError, match="same seconds are different times"):
        spot([events, write(on_tt, TIME=[1.0])], time_edges="0,2s")


def test_barycentred_times_are_not_mixed_with_local_ones(write, spot, table, tmp_path):
    local, moved = ({"MJDREF": 55000.0, "TIMEREF": place} for place in ("LOCAL", "SOLARSYSTEM"))
    files = [write(header, TIME=[1.0]) for header in (moved, local)]
    table("GTI", local, START=[0.0], STOP=[2.0]).writeto(gti := tmp_path / "gti.fits")

    assert (spot(files[1], gti=gti), spot(files, time_edges="55000,55001MJD")) == (1, [2])
    for options in ({"gti": gti}, {"time_edges": "0,500s"}, {"time_edges": "55000,55000.01MJD"}):
        with pytest.raises(InputError, match=f"{files[0].name}.* are barycentred"):
            spot(files, **options)
