import pytest

from tests import sim

# At collection, so that it precedes every backward pass in the process.
sim.install()


@pytest.fixture(autouse=True)
def fresh_devices():
    sim.reset()
    yield
    sim.reset()
