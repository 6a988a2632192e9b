import dask
import pytest
from cluster.conftest import api_server, bucket, dask_cluster, minio, place, slurm, slurm_daemons  # noqa: F401
from workflow.surveys import Survey


@pytest.fixture
def survey(tmp_path, tiny_blocks):
    """A cube of 2 bands with 4 × 4 chunks each, which another program wrote."""
    with dask.config.set(scheduler="synchronous"):
        yield Survey(tmp_path).with_cube()
