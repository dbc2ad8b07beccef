import pytest

import rolloutd


@pytest.fixture
def record(daemon, stream):
    return lambda env, **options: rolloutd.record(env, stream, address=daemon.address, **options)


@pytest.fixture
def read(daemon, stream):
    def close_and_read(env):
        env.close()
        return daemon.dataset(stream).read()

    return close_and_read
