"""The config that `auto_complete_config` is given."""

import json
from typing import Any

from inferry.repository.python.worker.tensors import TRITON_STRING_TO_NUMPY


class ModelConfig:
    """What `config.pbtxt` says stands. A model may add to it, and not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (own := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"The config's max_batch_size is {own}, above {max_batch_size}.")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("The config has sequence_batching, so it can't batch dynamically.")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: dict[str, Any]) -> None:
        own = self._config.setdefault("model_transaction_policy", transaction_policy_dict)
        if own != own | transaction_policy_dict:
            raise ValueError(f"The config's model_transaction_policy is {own}.")

    def add_input(self, input: dict[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: dict[str, Any]) -> None:
        self._add("output", output)

    def _add(self, role: str, tensor: dict[str, Any]) -> None:
        if missing := {"name", "data_type", "dims"} - tensor.keys():
            raise ValueError(f"The {role} {tensor} has no {', '.join(sorted(missing))}.")
        if tensor["data_type"] not in TRITON_STRING_TO_NUMPY:
            raise ValueError(f"{tensor['data_type']!r} is no data_type. One is 'TYPE_FP32'.")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        for own in self._config[role]:
            if own["name"] == tensor["name"]:
                for field, unset in (("data_type", "TYPE_INVALID"), ("dims", [])):
                    if own[field] not in (unset, tensor[field]):
                        raise ValueError(
                            f"The {role} {own['name']!r} has {field} {own[field]} in the config, "
                            f"and {tensor[field]} here."
                        )
                own.update(tensor)
                return
        self._config[role].append(tensor)
