import pytest

from fake_runner import until
from server.fake_server import FakeServer


def pytest_configure(config):
    # The openai package marks its own client for /v1/completions as deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:server.fake_server")


@pytest.fixture
def start():
    servers = []

    def start(**keywords):
        servers.append(FakeServer(**keywords))
        return servers[-1]

    yield start
    for server in servers:
        try:
            if server.health()["status"] == "ok":
                until(lambda server=server: server.metric("kv_pages_held") == 0)
        finally:
            server.close()


@pytest.fixture
def server(start):
    return start()
