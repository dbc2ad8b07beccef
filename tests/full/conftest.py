import contextlib
import secrets

import pytest

from tests.support import stores
from tests.support.proxy import Proxy


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Gives the object store of a kind, which is started at its first use."""
    running = {}

    def get(kind):
        if kind not in running:
            server = stores.SERVERS[kind](tmp_path_factory.mktemp(kind))
            stack.callback(server.close)
            server.wait()
            running[kind] = server
        return running[kind]

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name, value in stores.ENVIRONMENT.items():
            patch.setenv(name, value)
        yield get


@pytest.fixture(params=stores.SERVERS)
def kind(request):
    """A test that is for some kinds only parametrizes this itself."""
    return request.param


@pytest.fixture
def server(servers, kind):
    return servers(kind)


@pytest.fixture
def root(server):
    """An output path that holds nothing."""
    return f"{server.protocol}://{stores.BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def proxy(server):
    with contextlib.closing(Proxy(server.port)) as proxy:
        yield proxy
