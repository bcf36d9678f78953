import subprocess
from functools import partial

import pytest

from tests.api.cluster.deployment import deployed
from tests.support.kubernetes import NODE
from tests.support.model import MockModel


@pytest.fixture
def backend_name():
    return "kubernetes"


@pytest.fixture
def node_model(own_cluster):
    """The mock, on the node's address in the cluster's own network namespace."""
    with MockModel(NODE) as mock:
        yield mock


@pytest.fixture
def deploy(settings, own_cluster, postgres_image, node_model):
    """`with deploy() as deployment`"""
    archive = subprocess.check_output(["docker", "save", postgres_image])
    subprocess.run([*own_cluster.ctr, "images", "import", "-"], input=archive, check=True)
    return partial(deployed, own_cluster, postgres_image, node_model)
