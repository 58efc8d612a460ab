"""Builds and runs native/tests/checks.cpp, for this CPU and, under qemu, for others."""

import platform
import re
import subprocess
from pathlib import Path

import pytest
from skips import need

from inferry.engine import _native

ROOT = Path(__file__).parents[2]
IS_X86 = platform.machine() == "x86_64"
OTHER = "aarch64" if IS_X86 else "x86_64"

pytestmark = pytest.mark.timeout(1800)  # they compile the kernels, beside other tests


def build(name, *options):
    folder = ROOT / "build" / f"checks-{name}"
    options = ["-DINFERRY_CHECKS=ON", "-DCMAKE_BUILD_TYPE=Release", *options]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "checks"


def checked_by(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r"checked (\w+)", result.stdout)


def test_every_kernel_that_this_cpu_runs():
    assert checked_by(build("host")) == [*_native.instruction_sets(), "amx_model"]


def test_the_other_cpu_family():
    need(f"{OTHER}-linux-gnu-g++", f"qemu-{OTHER}")
    checks = build(
        OTHER,
        "-DCMAKE_SYSTEM_NAME=Linux",
        f"-DCMAKE_SYSTEM_PROCESSOR={OTHER}",
        f"-DCMAKE_CXX_COMPILER={OTHER}-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    expected = ["neon" if IS_X86 else "avx2", "portable"]
    assert checked_by(f"qemu-{OTHER}", "-cpu", "max", checks, "40", "emulated") == expected


def test_an_old_cpu_meets_no_instruction_that_it_lacks():
    qemu = f"qemu-{platform.machine()}"
    need(qemu)
    old = "Nehalem" if IS_X86 else "cortex-a53"
    assert checked_by(qemu, "-cpu", old, build("host"), "40", "emulated") == ["portable"]
