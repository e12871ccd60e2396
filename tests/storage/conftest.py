import pytest

from lightning_offload.compat.torch import plain_torch
from lightning_offload.storage.host import Host


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path / "offload")
    with plain_torch():
        yield host
    host.close()
