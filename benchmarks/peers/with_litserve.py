"""The model that doubles its input, behind LitServe, on the port given."""

import sys

import litserve
from with_mosec import double


class Double(litserve.LitAPI):
    def predict(self, requests: list[dict]) -> list[dict]:
        return [double(request) for request in requests]


if __name__ == "__main__":
    api = Double(max_batch_size=64, batch_timeout=0.001, api_path="/v2/models/double/infer")
    server = litserve.LitServer(api, accelerator="cpu")
    server.run("127.0.0.1", int(sys.argv[1]), log_level="error", generate_client_file=False)
