import pytest
import yaml

import skysift
from skysift.cluster.profiles import load_profile
from skysift.config.yaml_file import read_yaml


def nested(first, wrap, levels=12):
    """Each level repeats the one before it nine times."""
    lines = [f"a0: &a0 {first}"]
    for level in range(1, levels):
        lines.append(f"a{level}: &a{level} " + wrap.format(", ".join([f"*a{level - 1}"] * 9)))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        nested("x", "[{}]"),
        nested("[]", "[{}]"),
        nested("{k: v}", "{{<<: [{}]}}"),
        nested("x" * 9999, "[{}]", 4),
    ],
    ids=["lists", "empty lists", "merges", "long text"],
)
@pytest.mark.parametrize("read", [load_profile, skysift.run_workflow])
def test_aliases_that_multiply_are_refused(text, read, tmp_path):
    (file := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(skysift.InputError, match=r"a\.yaml grows by more than 1,000,000 characters"):
        read(file)


def test_ordinary_anchors_and_merges_are_read(tmp_path):
    steps = "".join(f"  - {{<<: *usual, name: step{i}, bands: *bands}}\n" for i in range(500))
    text = f"usual: &usual {{run: scan, name: a}}\nbands: &bands [soft, hard]\nsteps:\n{steps}"
    (tmp_path / "a.yaml").write_text(text)
    assert read_yaml(tmp_path / "a.yaml") == yaml.safe_load(text)


def test_an_alias_of_itself_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a [*a]")
    with pytest.raises(skysift.InputError, match="nested without end"):
        read_yaml(tmp_path / "a.yaml")
