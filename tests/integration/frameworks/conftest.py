import pytest
from support.probes import write_file

from stockade import AsyncSandbox


def pytest_configure(config):
    # Importing LangChain's suites applies these marks, whose plugins are disabled.
    for mark in ("benchmark", "vcr"):
        config.addinivalue_line("markers", mark)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def environment_with_secrets(environment):
    """An environment with a credential, a directory outside the workspace, and symlinks to both.

    The teardown asserts that the outside directory is unchanged.
    """
    write_file(environment.home / ".ssh/id_ed25519", "private key")
    write_file(environment.outside / "existing", "original\n")
    (environment.workspace / "key-link").symlink_to(environment.home / ".ssh/id_ed25519")
    (environment.workspace / "outside-link").symlink_to(environment.outside)
    yield environment
    assert {path.name: path.read_text() for path in environment.outside.iterdir()} == {
        "existing": "original\n"
    }


@pytest.fixture
async def sandbox(environment):
    async with AsyncSandbox(environment.build_policy()) as sandbox:
        yield sandbox
