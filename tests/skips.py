"""Skipping a test for want of something. In CI, a skip that isn't listed here is a failure."""

import os
import re
import shutil
import sys
from importlib.util import find_spec

import pytest

# Hardware that CI may have or lack, and tests that need another Python.
EXPECTED = re.compile(
    r"there is (a GPU|no GPU|no cuda:0|no ascend:0)|this CPU has no bf16|run on Python 3\.10.*"
    r"|\w+ has no usable wheels for this Python"
)
# The minor versions of Python 3 that each installs on. Triton needs numpy 1.
_PYTHONS = {"paddle2onnx": (10, 11), "calamine": (11, 99), "Ray": (11, 99), "Triton": (10, 12)}


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def need_modules(*modules):
    for module in modules:
        if not find_spec(module):
            pytest.skip(f"{module} is not installed")


def need_wheels(name):
    first, last = _PYTHONS[name]
    if not first <= sys.version_info.minor <= last:
        pytest.skip(f"{name} has no usable wheels for this Python")


def _fail_if_unexpected(report):
    if report.skipped and os.environ.get("CI"):
        is_xfail = vars(report).pop("wasxfail", None) is not None
        reason = "it is marked xfail" if is_xfail else report.longrepr[2].removeprefix("Skipped: ")
        if not EXPECTED.fullmatch(reason):
            report.outcome, report.longrepr = "failed", f"CI may not skip this test: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))
