import pytest

from benchmarks.reference.channels import build_channel_system
from ops_committor_xai.utils.seeding import seed_ops


@pytest.fixture
def system():
    with seed_ops(0):
        yield build_channel_system(friction=2.0)
