"""A model whose weights, labels and shadow change. Each version multiplies by its own number."""

from pathlib import Path
from typing import NamedTuple

import zoo

SHADOWS = (3, 4)  # which never answer


class Plan(NamedTuple):
    weights: dict[int, int]
    stable: int
    shadow: int | None

    def write(self, folder: Path) -> None:
        lines = ["[weights]", *(f"{version} = {x}" for version, x in self.weights.items())]
        lines += ["[labels]", f"stable = {self.stable}"]
        if self.shadow:
            lines += ["[shadow]", f"version = {self.shadow}"]
        (folder / "rollout.toml").write_text("\n".join(lines))


FIRST_PLAN = Plan({1: 70, 2: 30}, stable=1, shadow=3)
PLANS = (FIRST_PLAN, Plan({1: 100}, 1, 4), Plan({2: 100}, 2, 3), Plan({1: 0, 2: 100}, 1, None))


def write_model(root: Path, name: str, config: str) -> None:
    for version in (1, 2, *SHADOWS):
        zoo.onnx_model(root, name, zoo.times(version), config, version)
    FIRST_PLAN.write(root / name)
