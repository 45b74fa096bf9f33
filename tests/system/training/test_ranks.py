"""The benchmark's job, with two ranks under `torchrun`."""

import pytest

from benchmarks.training import dataset
from benchmarks.training.launching import SMALL_SHM, JobFailed, can_shrink_shm, launch


@pytest.mark.slow
def test_it_trains_alike_where_pytorchs_loader_runs_out_of_shm(tmp_path):
    if not can_shrink_shm():
        pytest.skip("this system allows no mount namespace")
    folder = tmp_path / "data"
    dataset.write(folder, 40_000)
    with pytest.raises(JobFailed, match=r"shared memory|No space left|Bus error"):
        launch(folder, "fork", uses_bridge=False, prefix=SMALL_SHM)
    ours = launch(folder, "forkserver", uses_bridge=True, prefix=SMALL_SHM)
    assert ours.losses == launch(folder, "fork", uses_bridge=False).losses
