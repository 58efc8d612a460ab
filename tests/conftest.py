import os
import signal

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # or PyTorch's idle threads starve the tests beside it
for name in [name for name in os.environ if name.startswith("INFERRY_")]:
    del os.environ[name]
os.environ["INFERRY_WEIGHT_CACHE_SIZE"] = "0"  # or real models would never be packed again

import hypothesis
import pytest
import tiny

import inferry

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest_plugins = ["skips"]
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no core idles while one of them ends the run."""
    longest = ("test_ray.py", "test_kernels.py", "test_manual.py", "test_examples.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama, with a tokenizer and a chat template."""
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """The same with a context so long that, told to ignore its end token, it runs for minutes."""
    made = tiny.model(max_position_embeddings=200_000)
    return tiny.save(made, tmp_path_factory.mktemp("models") / "endless")


@pytest.fixture(scope="session")
def generator(llama):
    return inferry.Generator(llama, precision="fp32")
