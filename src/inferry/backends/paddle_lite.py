"""Paddle Lite, on the CPU or through NNAdapter on Ascend. It has a process to itself."""

import ctypes
import os
import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from inferry.backends import store
from inferry.backends.base import Backend, Options, ascend_precision_mode
from inferry.backends.formats import Format, ModelFile
from inferry.backends.paddle_files import read_program
from inferry.core.errors import LoadError, quote
from inferry.core.tensors import Tensors

_IS_ARM = platform.machine() in ("aarch64", "arm64")
_ASCEND = "huawei_ascend_npu"
_POWER_MODES = ("high", "low", "full", "no_bind", "rand_high", "rand_low")


class PaddleLite(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        # On x86 its threads are MKL's, which reads these when it is loaded.
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(options.num_threads)
        from paddlelite import lite

        self.inputs, self.outputs, _ = read_program(file)
        if options.kind == "ascend":
            _require_nnadapter(Path(lite.__file__).with_name("libs"))
        elif given := [name for name in options.settings if name.startswith("nnadapter_")]:
            raise LoadError(f"The setting {given[0]} is for the device ascend:N.")
        elif options.lowered and not _IS_ARM:
            raise LoadError("Paddle Lite has fp16 only on Arm and Ascend. Leave the precision out.")
        self._predictor = lite.create_paddle_predictor(configure(lite, file, options))

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        for name, array in inputs.items():
            self._predictor.get_input_by_name(name).from_numpy(array)
        self._predictor.run()
        return {name: self._predictor.get_output_by_name(name).numpy().copy() for name in outputs}


def configure(lite: Any, file: ModelFile, options: Options) -> Any:
    """Ascend takes the whole graph, and keeps what it compiles. The CPU takes it optimised."""
    if options.kind == "ascend" and file.format is Format.PADDLE:
        config = _full_config(lite, file, options)
    else:
        config = lite.MobileConfig()
        config.set_model_from_file(str(_optimised(lite, file, options)))
    if hasattr(config, "set_threads"):
        config.set_threads(options.num_threads)
    if mode := options.settings.get("power_mode"):
        if mode not in _POWER_MODES:
            raise LoadError(f"power_mode is one of {', '.join(_POWER_MODES)}, not {quote(mode)}.")
        if _IS_ARM:  # which chooses between big and little cores
            config.set_power_mode(getattr(lite.PowerMode, f"LITE_POWER_{mode.upper()}"))
    if options.kind == "ascend":
        for name, value in _nnadapter_settings(file, options).items():
            if not hasattr(config, f"set_{name}"):
                raise LoadError(f"{name} applies as a model is optimised. Give the .pdmodel.")
            getattr(config, f"set_{name}")(value.split(",") if name.endswith("_names") else value)
    return config


def _nnadapter_settings(file: ModelFile, options: Options) -> dict[str, str]:
    given = {k: v for k, v in options.settings.items() if k.startswith("nnadapter_")}
    properties = {
        "HUAWEI_ASCEND_NPU_SELECTED_DEVICE_IDS": str(options.index),
        "HUAWEI_ASCEND_NPU_PRECISION_MODE": ascend_precision_mode(options),
    }
    for pair in filter(None, given.pop("nnadapter_context_properties", "").split(";")):
        name, _, properties[name] = pair.partition("=")
    if "nnadapter_model_cache_dir" not in given:
        compiled = store.place(file, options, ".nnadapter", properties, given)
        compiled.mkdir(parents=True, exist_ok=True)
        given["nnadapter_model_cache_dir"] = str(compiled)
    context = "".join(f"{name}={value};" for name, value in properties.items())
    return {"nnadapter_device_names": _ASCEND, "nnadapter_context_properties": context, **given}


def _full_config(lite: Any, file: ModelFile, options: Options) -> Any:
    targets, precisions = lite.TargetType, lite.PrecisionType
    cpu = targets.ARM if _IS_ARM else targets.X86
    places = [(targets.NNAdapter, precisions.INT8), (targets.NNAdapter, precisions.FP32)]
    places = (
        places if options.kind == "ascend" else [(cpu, precisions.FP16)] * bool(options.lowered)
    )
    places += [(cpu, precisions.FP32), (cpu, precisions.INT64), (targets.Host, precisions.FP32)]
    config = lite.CxxConfig()
    config.set_model_file(str(file.path))
    config.set_param_file(str(file.weights or ""))
    config.set_valid_places([lite.Place(*place) for place in places])
    return config


def _optimised(lite: Any, file: ModelFile, options: Options) -> Path:
    if file.format is Format.LITE:
        return file.path
    facts = store.version_of("paddlelite"), platform.machine(), options.lowered
    target = store.place(file, options, ".nb", *facts)
    return store.kept(target, partial(_optimise, lite, _full_config(lite, file, options)))


def _optimise(lite: Any, config: Any, target: Path) -> None:
    lite.create_paddle_predictor(config).save_optimized_model(str(target.with_suffix("")))


def _require_nnadapter(bundled: Path) -> None:
    """A build without it accepts every NNAdapter setting, and then runs on the CPU."""
    for name in ("libnnadapter.so", f"lib{_ASCEND}.so"):
        try:
            ctypes.CDLL(str(bundled / name) if (bundled / name).exists() else name)
        except OSError as error:
            raise LoadError(
                f"This Paddle Lite can't use Ascend ({error}). It needs CANN, and a build from "
                "source with --with_nnadapter=ON --nnadapter_with_huawei_ascend_npu=ON "
                "--with_python=ON, whose libraries are on LD_LIBRARY_PATH."
            ) from None
