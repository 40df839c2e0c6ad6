import pytest
from simulated_gpu import simulated

from tensmith.target import cuda_driver, get_target


@pytest.fixture(params=["simulated", "hardware"])
def gpu(request):
    """A target whose code runs: on the processor, with its threads in either order, or on this machine's GPU."""
    if request.param == "hardware":
        yield request.getfixturevalue("hardware")
    else:
        with simulated(backwards=request.param == "backwards", lazily=request.param == "lazily"):
            yield get_target("cuda")


@pytest.fixture
def hardware():
    if not cuda_driver.present():
        pytest.skip("there is no GPU")
    return get_target("cuda")
