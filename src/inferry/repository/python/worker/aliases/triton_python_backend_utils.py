"""The name under which a model imports `pb_utils`."""

import sys

from inferry.repository.python.worker import pb_utils

sys.modules[__name__] = pb_utils
