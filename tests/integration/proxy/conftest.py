import pytest
from support.proxy.proxy_fixture import HttpHandler, LoopbackServer, ProxyFixture, echo_data


@pytest.fixture(scope="session")
def proxy():
    """A proxy that allows every loopback port, where the tests' servers listen, and no other host."""
    with ProxyFixture(["localhost"]) as proxy:
        yield proxy


@pytest.fixture
def http_server():
    with LoopbackServer(HttpHandler) as server:
        yield server


@pytest.fixture
def echo_server():
    with LoopbackServer(echo_data) as server:
        yield server
