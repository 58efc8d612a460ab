"""The name of the compiled half of Triton's module, which some models import too."""

import sys

from inferry.repository.python.worker import pb_utils

sys.modules[__name__] = pb_utils
