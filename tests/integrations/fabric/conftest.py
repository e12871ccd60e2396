import pytest

from tests import parity


@pytest.fixture(params=["disk", "device"])
def placement(request):
    return parity.Placement.named(request.param)
