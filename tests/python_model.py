"""The `model.py` of the tests' Python models, which a real Triton runs too.

A model's parameter `act` names the method that answers each of its requests.
"""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


def get(request, name):
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def answer(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])


def text(value):
    return np.array([json.dumps(value, sort_keys=True).encode()], dtype=object)


class TritonPythonModel:
    def initialize(self, args):
        self.args, self.config = args, json.loads(args["model_config"])
        self.settings = {k: v["string_value"] for k, v in self.config["parameters"].items()}
        self.totals = {}
        if "fails_if" in self.settings and Path(self.settings["fails_if"]).exists():
            raise RuntimeError("told to fail")

    def execute(self, requests):
        self.batch = requests
        self.record([get(request, "x").ravel().tolist() for request in requests if self.records])
        time.sleep(float(self.settings.get("seconds", 0)))
        responses = [getattr(self, self.settings["act"])(request) for request in requests]
        return None if pb.using_decoupled_model_transaction_policy(self.config) else responses

    def finalize(self):
        self.record("finalized")

    @property
    def records(self):
        return "journal" in self.settings

    def record(self, entry):
        if self.records:
            with Path(self.settings["journal"]).open("a") as journal:
                print(json.dumps(entry), file=journal)

    def echo(self, request):
        return answer(**{f"{each.name()}_out": each.as_numpy() for each in request.inputs()})

    def scale(self, request):
        """Some values of x have a meaning."""
        x = get(request, "x")
        if (x == -1).any():
            raise ValueError("poisoned")
        if (x == -2).any():
            os._exit(3)
        if (x == -3).any():
            return pb.InferenceResponse(error=pb.TritonError("no", pb.TritonError.INVALID_ARG))
        if (x == -4).any():
            time.sleep(600)
        if (x == -5).any():
            while not Path(self.settings["gate"]).exists():
                time.sleep(0.005)
        factor = np.float32(self.settings.get("factor", self.args["model_version"]))
        return answer(y=x * factor, pid=np.full((len(x), 1), os.getpid(), np.int32))

    def tell(self, request):
        facts = {
            "id": request.request_id(),
            "parameters": json.loads(request.parameters()),
            "outputs": sorted(request.requested_output_names()),
            "inputs": {each.name(): [each.shape(), each.is_cpu()] for each in request.inputs()},
            "args": {k: Path(v).name for k, v in self.args.items() if k != "model_config"},
            "folder": Path(pb.get_model_dir()).parts[-2:],
        }
        return answer(facts=text(facts)[None], flat=get(request, "flat"))

    def add_up(self, request):
        """Keeps its own state, by the sequence's id."""
        controls = {name: get(request, name).tolist() for name in ("start", "end", "ready", "id")}
        key = request.correlation_id()
        if get(request, "start").item():
            self.totals[key] = 0
        self.totals[key] = self.totals.get(key, 0) + get(request, "x")
        facts = {**controls, "flags": request.flags()}
        return answer(y=self.totals[key], facts=text(facts)[None])

    def slot(self, request):
        if (get(request, "x") == -2).any():
            os._exit(3)
        place = [self.batch.index(request), os.getpid()]
        return answer(y=np.array([place], np.float32))

    def carry(self, request):
        """Leaves its state to the server."""
        total = get(request, "total") + get(request, "x")
        return answer(y=total, next_total=total)

    def count(self, request):
        """Decoupled: from 0 up to n, from a thread. A negative n ends in an error."""

        def send(sender, n):
            for i in range(abs(n)):
                if sender.is_cancelled():
                    self.record("cancelled")
                    break
                sender.send(answer(i=np.array([i], np.int32)))
                time.sleep(float(self.settings.get("pause", 0)))
            last = pb.InferenceResponse(error=pb.TritonError("negative")) if n < 0 else None
            sender.send(last, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        arguments = (request.get_response_sender(), get(request, "x").item())
        threading.Thread(target=send, args=arguments).start()

    def call(self, request):
        """Calls the model that the request names."""
        name, x = get(request, "model")[0].decode(), get(request, "x")
        if name == "count":
            inner = pb.InferenceRequest(
                model_name=name,
                inputs=[pb.Tensor("x", x.ravel()[:1].astype(np.int32))],
                requested_output_names=["i"],
            )
            parts = [pb.get_output_tensor_by_name(each, "i") for each in inner.exec(decoupled=True)]
            return answer(y=np.array([[p.as_numpy()[0] for p in parts if p]], np.float32))
        inputs = [pb.Tensor("x", x)]
        inner = pb.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=["y"])
        response = inner.exec()
        if response.has_error():
            raise pb.TritonModelException(response.error().message())
        return answer(y=pb.get_output_tensor_by_name(response, "y").as_numpy())
