import astropy.units as u
import pytest

from skysift.sky.lengths import length


@pytest.mark.parametrize("value", [1800 * u.mas, 1.8e6 * u.uas, (5e-4 * u.deg).to(u.mrad), "1800mas"])
def test_an_angle_may_have_any_unit(value):
    assert str(length(value)) == "0.0005deg"


@pytest.mark.parametrize("value", [2 * u.m, 2 * u.one, [1, 2] * u.deg, -1 * u.mas])
def test_other_quantities_are_refused(value):
    with pytest.raises(ValueError, match="a size with its unit"):
        length(value)
