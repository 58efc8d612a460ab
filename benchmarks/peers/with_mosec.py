"""The model that doubles its input, behind mosec. It takes mosec's flags."""

import mosec
import numpy as np


class Double(mosec.Worker):
    def forward(self, requests: list[dict]) -> list[dict]:
        return [double(request) for request in requests]


def double(request: dict) -> dict:
    x = request["inputs"][0]
    y = np.array(x["data"], np.float32).reshape(x["shape"]) * 2
    return {"outputs": [{**x, "name": "y", "data": y.ravel().tolist()}]}


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(
        Double, max_batch_size=64, max_wait_time=1, route="/v2/models/double/infer"
    )
    server.run()
