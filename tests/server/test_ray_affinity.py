"""Which replica answers a request. test_ray.py has the same on a real cluster."""

import asyncio

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferry.core.errors import UnavailableError
from inferry.server.ray.affinity import AffinityMiddleware, Bid, choose
from inferry.server.ray.prefixes import ServedRequests, digests_of
from inferry.transport.access import Access
from inferry.transport.asgi import Exchange

RULES = "Be brief. " * 100
FIELDS = st.sampled_from(["messages", "input", "prompt", "system", "role", "content"])
JSON = st.recursive(
    st.none() | st.integers(0, 9) | st.text(max_size=200),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner),
)


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return {
        "messages": [
            {"role": r, "content": x} for r, x in zip(roles, [RULES, *texts], strict=False)
        ]
    }


def match(earlier, later):
    served = ServedRequests()
    for body in earlier:
        served.add(digests_of(body))
    return served.match(digests_of(later).prefixes)


def test_only_a_continuation_matches():
    assert match([chat("a")], chat("a", "b", "c")) == 1
    assert match([chat("a"), chat("a", "b", "c")], chat("a", "b", "c", "d", "e")) == 2
    assert match([chat("a")], chat("x", "b", "c")) == 0
    assert match([chat("a")], {**chat("a", "b", "c"), "model": "another"}) == 0
    assert match([{"prompt": RULES + "a" * 200}], {"prompt": RULES + "a" * 400})
    assert not match([{"prompt": RULES + "a" * 200}], {"prompt": RULES + "b" * 400})


def test_a_message_matches_however_a_client_spells_it():
    marked = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
    assert match([chat(marked)], chat("a", "b", "c"))
    items = [{"type": "message", "content": "a", "role": "user"}, {"type": "function_call"}]
    assert match([{"input": "a"}], {"input": items})


def test_a_prefix_that_many_share_stops_drawing_them():
    asked = [{"prompt": f"{RULES}{n}?"} for n in range(10)]
    assert (bool(match(asked[:1], asked[9])), match(asked[:9], asked[9])) == (True, 0)
    branches = [chat("a"), *(chat("a", "b", str(n)) for n in range(9))]
    assert match(branches, chat("a", "b", "c")) == 0


@given(st.dictionaries(FIELDS, JSON))
def test_any_body_has_digests(body):
    assert len(digests_of(body).whole) == 8


def test_the_longest_match_wins_unless_its_replica_is_far_busier():
    assert choose(Bid(1, 0), {"a": Bid(1, 0), "b": Bid(2, 0), "c": Bid(3, 4)}) == "c"
    assert choose(Bid(1, 0), {"a": Bid(1, 0), "c": Bid(3, 5)}) is None
    assert choose(Bid(1, 20), {"c": Bid(3, 30)}) == "c"


class LostPeer:
    """It claims every prefix, and then fails."""

    calls = 0

    def ids(self):
        return ["lost"]

    async def bids(self, _):
        self.calls += 1
        return {"lost": Bid(9, 0)}

    async def forward(self, *_):
        raise UnavailableError("The replica failed.")
        yield


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "calls"),
    [
        ("/v1/messages", chat("a", "b", "c"), "k", 200, 1),
        ("/v1/messages", chat("a", "b", "c"), "wrong", 200, 0),
        ("/v1/messages", chat("a"), "k", 200, 0),
        ("/v2/models/m/infer", chat("a", "b", "c"), "k", 200, 0),
        ("/v1/responses", {"previous_response_id": "resp_lost" + "0" * 32}, "k", 503, 0),
    ],
)
def test_peers_are_asked_only_of_later_turns_and_may_fail(path, body, key, status, calls):
    async def echo(*connection):
        exchange = Exchange(*connection)
        await exchange.respond(200, await exchange.read_body(), "application/json")

    async def post():
        transport = httpx.ASGITransport(AffinityMiddleware(echo, Access(key="k"), peers))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            return await http.post(path, json=body, headers={"authorization": f"Bearer {key}"})

    peers = LostPeer()
    reply = asyncio.run(post())
    assert (reply.status_code, reply.json() == body, peers.calls) == (status, status == 200, calls)
