import re
import unicodedata

import numpy as np
import pytest
from workflow.surveys import SIDE, Survey

import skysift
from skysift.workflow.commands import COMMANDS

CLEAN = """\
cube: cube.zarr
output: produits été
cluster: portable é.yaml
keep: 2
steps:
  - name: pixels
    run: scan
    alpha: 0.000001
    bands: 0,1
    sum_bands: true
"""


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: re.sub(r": ([\d.]+)\n", r': "\1"\n', text).encode(),
        lambda text: text.replace("0.000001", "1e-6").replace("0,1", "[0, 1]").encode(),
        lambda text: text.replace("sum_bands: true", "sum-bands: Yes").replace("scan", "Scan").encode(),
    ],
)
def test_files_as_people_save_them_mean_the_same(survey, save):
    files = {survey.file: CLEAN, survey.folder / "portable é.yaml": "type: laptop\nthreads: 1\n"}
    for file, text in files.items():
        file.write_bytes(text.encode())
    clean = survey.run()["pixels"]
    for file, text in files.items():
        file.write_bytes(save(text))

    step = survey.run()["pixels"]

    assert (step["computed"], step["path"]) == (0, clean["path"])
    assert "produits été" in unicodedata.normalize("NFC", step["path"])


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("keep: 2", "keep: 2\nkeep: 3", 4, "on line 3 too"),
        ("alpha: 1e-3", "sum_time: 1, sum-time: 0", 5, "too"),
        ("keep: 2", "kep: 2", 3, "Did you mean 'keep'"),
        ("keep: 2", "keep: 0", 3, "1 or more"),
        ("keep: 2", "cluster: slurn", 3, "Did you mean 'slurm'"),
        ("keep: 2", "cluster: big.yaml", 3, "does not exist"),
        ("keep: 2", "ingest: {counts: a.fits}", 3, "Keep only one"),
        ("cube.zarr", "cub.zarr", 1, "does not exist"),
        ("cube.zarr", "'{tile}'", 1, "tiles: data/"),
        ("output: products\n", "", 1, "output: products"),
        ("output: products", "output: cube.zarr/products", 2, "never changed"),
        ("alpha: 1e-3", "alpah: 1e-3", 5, "Did you mean 'alpha'"),
        ("alpha: 1e-3", "alpha: 2", 5, "at most 1"),
        ("alpha: 1e-3", "output: a.zarr", 5, "Remove `output`"),
        ("alpha: 1e-3", "input: sources", 5, "no earlier step"),
        ("run: detect", "run: detetc", 6, "Did you mean 'detect'"),
        ("run: detect", "run: verify", 6, "makes no product"),
        ("run: detect", "command: detect", 6, "Did you mean 'run'"),
        ("name: sources", "name: Pixels", 6, "is taken"),
        ("name: sources", "name: ../up", 6, "cannot name a folder"),
        ("radius: 1px", "radius: 1px, input: pixels", 6, "cannot read what 'pixels' makes"),
        ("radius: 1px", "radius: wide", 6, "radius must be"),
        ("radius: 1px", "min_ts: 9", 6, "either `radius`"),
        ("radius: 1px", "psf: psf.fits", 6, "psf.fits does not exist"),
        ("radius: 1px", "radius: 1px, output: ../a.fits", 6, "without a folder"),
        ("run: detect, radius: 1px", "run: background", 6, "needs `radius:`"),
    ],
)
def test_a_mistake_is_named_by_its_line_before_any_work(survey, old, new, line, words):
    text = (
        "cube: cube.zarr\noutput: products\nkeep: 2\nsteps:\n"
        "  - {name: pixels, run: scan, alpha: 1e-3}\n  - {name: sources, run: detect, radius: 1px}\n"
    )
    survey.file.write_text(text.replace(old, new))

    with pytest.raises(skysift.InputError, match=f"workflow.yaml, line {line}: .*{re.escape(words)}"):
        survey.run()

    assert not survey.products.exists()


def test_paths_are_relative_to_the_file_whatever_its_folder_is_called(tmp_path):
    survey = Survey(tmp_path / "Åsa's [new] data*")
    survey.week(1), survey.week(2)
    survey.image("skip.fits", np.eye(SIDE, dtype="i2"))
    survey.describe(
        "{name: fitted, run: fit, template: [flat], exclude: [skip.fits, 'dec>0.1']}",
        "{name: sources, run: detect, input: fitted, psf: 'gaussian:1px', output: list.fits}",
        head="ingest:\n  counts: counts_*.fits[0]\n  model: {flat: 'model_?.fits'}\n  stack: time",
    )

    steps = survey.run()

    assert steps["sources"]["path"] == str(survey.products / "sources/v000001/list.fits")
    assert skysift.open_cube(survey.products / "fitted").sizes["time"] == 2


def test_every_command_that_writes_a_product_is_a_step():
    others = {name for name, command in COMMANDS.items() if not command.makes}

    assert others == {"demo", "run", "submit", "info", "verify"}


@pytest.mark.parametrize("psf", ["gaussian:1px", "Gauss=1px"])
def test_a_psf_that_the_command_takes_is_no_path_in_a_workflow(survey, psf):
    survey.file.write_text(
        f"cube: cube.zarr\noutput: out\nsteps:\n  - {{run: ts-map, psf: '{psf}', sum_bands: yes}}\n"
    )
    assert survey.run()["ts-map"]["summary"]["tested"] > 0
