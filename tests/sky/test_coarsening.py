import numpy as np
import pytest
from numpy.testing import assert_allclose
from skies import SKIES, distances, sky_cube

from skysift.sky.coarsening import coarsening
from skysift.sky.lengths import Length
from skysift.sky.neighbours.choosing import for_discs
from skysift.sky.scales import map_geometry


def geometry_of(cube):
    return map_geometry("cube", cube.coords.to_dataset(), dict(cube.counts.sizes))


def whole(geometry):
    return {dim: slice(0, size) for dim, size in geometry.sizes.items()}


def vectors(geometry):
    return np.asarray(geometry.sky_coords().cartesian.xyz)


def interpolate(cells, values, pixels):
    parts = [values[:, *part.values()] for part in cells.cells_around(pixels)]
    return cells.interpolate(np.concatenate(parts, axis=-1), pixels)


@pytest.mark.parametrize("name", SKIES)
@pytest.mark.parametrize("width", [2, 5])
def test_each_pixel_is_summed_once_into_a_cell_that_lies_on_it(name, width):
    cube, scale = sky_cube(name)
    fine = geometry_of(cube)
    cells = coarsening(fine, width)

    number, *sums = cells.sums(np.stack([np.ones(cube.counts.shape), *vectors(fine)]), whole(cells.coarse))

    assert number.sum() == cube.counts.size and number.min() > 0
    full = (number == number.max()) & np.isfinite(sums[0] + vectors(cells.coarse)[0])
    apart = np.linalg.norm(sums / np.linalg.norm(sums, axis=0) - vectors(cells.coarse), axis=0)
    assert np.degrees(apart[full]).max() < (1.5 if name == "aitoff" else 0.9) * scale


@pytest.mark.parametrize("name", ["all sky", "rows on the poles", "healpix"])
def test_a_smooth_map_is_interpolated_over_seams_and_base_cells_in_any_parts(name):
    fine = geometry_of(sky_cube(name)[0])
    cells = coarsening(fine, 2)
    number, *sums = cells.sums(
        np.stack([np.ones(tuple(fine.sizes.values())), *vectors(fine)]), whole(cells.coarse)
    )
    values, last = sums / number, list(fine.sizes)[-1]

    found = interpolate(cells, values, whole(fine))

    error = np.linalg.norm(found - vectors(fine), axis=0)
    # The nearest cell's value would be off by 0.7 pixels: 0.045 on HEALPix, and 0.12 on the images.
    if name == "healpix":  # where only three base cells meet, it is no better than that
        assert np.median(error) < 0.005 and error.max() < 0.045
    else:  # the outermost rows are not interpolated over the pole
        assert error[2:-2].max() < 0.045
    for part in (slice(0, 1), slice(5, 22), slice(fine.sizes[last] - 3, fine.sizes[last])):
        assert_allclose(interpolate(cells, values, whole(fine) | {last: part}), found[..., part], atol=1e-7)


@pytest.mark.parametrize("name", ["high strip", "almost around", "all sky", "aitoff", "healpix patch"])
@pytest.mark.parametrize("columns", [slice(3, 9), None])
def test_sums_over_a_window_can_be_summed_again_within_the_reach(name, columns):
    cube, scale = sky_cube(name)
    geometry, apart = geometry_of(cube), distances(cube)
    values = np.random.default_rng(0).random(cube.counts.shape)
    first, second = 2.3 * scale, 3.4 * scale
    expected = ((apart <= second) @ ((apart <= first) @ values.ravel())).reshape(values.shape)
    region = whole(geometry) | ({list(geometry.sizes)[-1]: columns} if columns else {})
    around = for_discs(geometry, Length(first + second, False)).surroundings(region)
    plane, is_pixel = np.zeros(around.sky.shape), np.zeros(around.sky.shape)
    for piece in around.sky.pieces:
        plane[piece.target], is_pixel[piece.target] = values[*piece.source.values()], 1

    once = around.window_sums([plane], Length(first, False))[0] * is_pixel
    twice = around.window_sums([plane, plane, once], Length(second, False))[2]

    assert_allclose(around.in_block(twice), expected[*region.values()], rtol=1e-12)
