import pytest


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFERRY_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
