import dataclasses
from pathlib import Path

import pytest

from skysift import InputError, OptionError
from skysift.cluster.profiles import BUILT_IN, Profile, load_profile
from skysift.config.yaml_file import read_yaml

ROOT = Path(__file__).parents[2]
PLAIN = "type: slurm\nworkers: 8\nmemory: 4GB\nwalltime: 01:30:00\nqueue: no\naccount: 0123\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "p.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "p.yaml"

    return save


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "  \r\n"),
        f"# für später\n---\n{PLAIN}threads:\n...\n",
        PLAIN.replace("8", "'8'").replace("slurm", "SLURM").replace("4GB", '"4000 mb"'),
        PLAIN.replace("01:30:00", "1h 30min"),
        PLAIN.replace("01:30:00", "0-1:30:00"),
        PLAIN.replace("workers: 8", "<<: {workers: 8, queue: other}"),
    ],
)
def test_a_profile_reads_the_same_however_it_was_typed_and_saved(saved, text):
    file = saved(text)
    expected = Profile(
        "slurm", str(file), workers=8, memory=4 * 10**9, walltime=5400, queue="no", account="0123"
    )

    assert load_profile(file) == expected


def test_values_stay_text_for_their_own_parsers(saved):
    settings = read_yaml(saved("steps:\n  - {name: a}\n  - name: b\n    alpha: 1e-6\n"))

    assert settings["steps"][1].value("alpha", float) == 1e-6
    assert settings["steps"][1].lines["alpha"] == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type: slurm\nwaltime: 1h", "line 2: .* Did you mean 'walltime'"),
        ("type: slurm\npartition: a", "line 2: .* Did you mean 'queue'"),
        ("type: slurm\nn_workers: 1", "line 2: .* Did you mean 'workers'"),
        ("type: slrum", "line 1: .* Did you mean 'slurm'"),
        ("workers: 2\nkind: slurm", "line 2: .* Did you mean 'type'"),
        ("workers: 2", "needs `type:`"),
        ("type: local\nqueue: a", "line 2: queue is for the types slurm"),
        ("type: local\nworkers: 1\nworkers: 2", "line 3: workers is on line 2 too"),
        ("type: local\nworkers: 0", "line 2: workers must be a whole number"),
        ("type: local\nworkers: [1]", "line 2: workers must be a whole number"),
        ("type: local\nmemory: 4000", "line 2: memory must be a size with its unit"),
        ("type: local\nmemory: 4,5GB", "line 2: memory must be a size"),
        ("type: slurm\nwalltime: 30:00", "line 2: walltime must be a time with its unit"),
        ('type: slurm\nqueue: "a\\ntouch b"', "line 2: queue must be one word"),
        ("type: slurm\naccount: a;b", "line 2: account must be one word"),
        ("type: slurm\nenvironment: {a b: c}", "line 2: environment must be lines of `NAME: value`"),
        ("type: slurm\nsetup:\n  - echo a: b", "line 2: setup must be .* in quotes"),
        ("type: slurm\ndirectives:\n  - #SBATCH --hold", "line 2: directives must be a list of lines"),
        ("type: slurm\nworkers: 3\nworkers_per_job: 2", "line 2: .* a multiple"),
        ("type: existing", "needs its `address:`"),
        ("type: existing\naddress: tcp://a:1\ntls_ca: b", "line 3: TLS needs a tls:// address"),
        ("type: local\nenvironment:\n\tA: b", "line 3: .* not tabs"),
        ("type: 'local\nworkers: 2\n", "line 1: this is not valid YAML"),
        ("type:local", "a space after each colon"),
        ("", "key: value"),
        ("a: &a [*a]", "refers to itself"),
        ("type: local # für".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_bad_profile_names_its_file_line_and_fix(saved, text, message):
    with pytest.raises(InputError, match=rf"p\.yaml.*{message}"):
        load_profile(saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [("slrum", "Did you mean 'slurm'"), ("tcp://head", "with a port"), ("", "Choose from")],
)
def test_an_unknown_cluster_is_wrong_usage(text, message):
    with pytest.raises(OptionError, match=message):
        load_profile(text)


def test_names_addresses_and_files_are_told_apart(tmp_path):
    assert [load_profile(name).type for name in BUILT_IN] == list(BUILT_IN)
    assert load_profile("tls://[::1]:8786/").address == "tls://[::1]:8786"
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml does not exist"):
        load_profile(tmp_path / "absent.yaml")


def test_each_built_in_type_has_a_valid_example():
    assert [load_profile(ROOT / f"deploy/profiles/{name}.yaml").type for name in BUILT_IN] == list(BUILT_IN)


def test_each_key_is_documented():
    page = (ROOT / "docs/clusters.md").read_text()

    assert {field.name for field in dataclasses.fields(Profile) if f"`{field.name}`" not in page} == {"label"}
