"""What any reply to a spoiled request must be."""

import json

JSON = {"content-type": "application/json"}


def check(reply):
    assert reply.status_code in (200, 400, 404, 413, 501), reply.text
    assert "Its log has the rest" not in reply.text  # as a stream would say, after its 200
    if reply.headers["content-type"] == "application/json":
        answer = json.loads(reply.content)
        assert reply.status_code == 200 or answer.get("error") or answer["message"]
