import pytest

from tests.support.samples import numbered


@pytest.fixture(scope="session")
def hundred(daemon):
    """The folder of rows 0 to 99, in ten files. It is shared, so no test may change it."""
    with daemon.writer("ten/hundred") as writer:
        writer.write(numbered(0, 100))
        writer.publish()
    return daemon.output / "ten/hundred"
