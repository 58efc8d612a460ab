import chats
import httpx
import pytest
import tiny

import inferry


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """A model with Hermes's calls, which can think."""
    source = chats.template("Hermes", chats.THINKING)
    with inferry.Generator(chats.save(tmp_path_factory.mktemp("agent"), source)) as generator:
        yield generator


@pytest.fixture
def say(monkeypatch, agent):
    return chats.Script(monkeypatch, agent)


@pytest.fixture(scope="package")
def embedder(tmp_path_factory):
    return inferry.Embedder(tiny.save(tiny.model("bert", ""), tmp_path_factory.mktemp("embed")))


@pytest.fixture(scope="package")
def server(agent, embedder):
    with (
        chats.serving_here(agent=agent, embed=embedder) as served,
        httpx.Client(base_url=served.url, timeout=60, trust_env=False) as served.http,
    ):
        yield served
