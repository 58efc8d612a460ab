"""Which requests are traced, and where their spans go. It can be pickled, for a replica."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TraceOptions:
    """What is `None` is left to the SDK, and so to its `OTEL_*` variables."""

    url: str | None = None
    # Of the requests that bring no trace, one in `rate` is traced, until `count` have been.
    rate: int = 1
    count: int = -1
    takes_content: bool = False
    resource: Mapping[str, str] = field(default_factory=dict)
    queue_size: int | None = None
    delay_ms: int | None = None
    batch_size: int | None = None
