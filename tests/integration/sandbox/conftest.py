import pytest

from stockade import Policy, Sandbox


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="module")
def sandbox(workspace):
    with Sandbox(Policy(workspace)) as sandbox:
        yield sandbox
