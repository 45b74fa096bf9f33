import pytest


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(serve, data, short_dir):
    """Each service that it starts has the same endpoint and `data_dir`."""
    return lambda **own: serve(f"{short_dir}/b", **{"data_dir": data, "capacity": "16MiB"} | own)
