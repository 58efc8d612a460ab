"""A place in an object store, as Triton spells it."""

import re
from dataclasses import dataclass, replace

from inferry.core.errors import LoadError, quote

_SCHEME = re.compile(r"([a-z][a-z0-9+]{1,15})://", re.IGNORECASE)
_BUCKET_AND_KEY = r"(?P<bucket>[\w$][\w.-]*)(?P<key>/.*)?"
_ENDPOINT = r"https?://[\w.-]+(?::\d{1,5})?|(?:https?://)?(?:[\w.-]+|\[[\da-f:]+\]):\d{1,5}"
_FORMS = {
    "s3": (rf"(?:(?P<host>{_ENDPOINT})/+)?", "s3://BUCKET/PATH, or s3://HOST:PORT/BUCKET/PATH"),
    "gs": (r"(?P<host>)", "gs://BUCKET/PATH"),
    "as": (r"(?P<host>\w+(?:\.blob\.core\.windows\.net)?)/+", "as://ACCOUNT/CONTAINER/PATH"),
}


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str  # S3's endpoint, if one is named, or Azure's account
    bucket: str
    key: str = ""  # with no slash at either end

    def __str__(self) -> str:
        return f"{self.scheme}://" + "/".join(filter(None, [self.host, self.bucket, self.key]))

    def __truediv__(self, name: str) -> "Address":
        return replace(self, key="/".join(filter(None, [self.key, name])))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> "Address":
        return replace(self, key=self.key.rpartition("/")[0])


def is_address(text: str) -> bool:
    """Whether it is meant for one, even if it is wrongly written or of an unknown store."""
    return bool(_SCHEME.match(text))


def read_address(text: str) -> Address:
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) not in _FORMS:
        forms = ", ".join(form for _, form in _FORMS.values())
        raise LoadError(f"Models can't be read from {scheme}://. Name a folder, or {forms}.")
    # These aren't quoted, since what they hold may be secret.
    if re.match(r"(https?://)?[^/]*@|[^/:]+:(?!//|\d+/).*@", rest) or "?" in rest:
        raise LoadError(
            f"An {scheme}:// address can't hold credentials or a query. Put credentials in "
            "environment variables, or in the file that TRITON_CLOUD_CREDENTIAL_PATH names."
        )
    host, form = _FORMS[scheme]
    found = re.fullmatch(host + _BUCKET_AND_KEY, rest, re.ASCII | re.IGNORECASE)
    parts = [part for part in (found["key"] or "").split("/") if part] if found else []
    if not found or not all(map(is_plain_name, parts)):
        raise LoadError(f"{quote(text)} is no address. Write {form}.")
    return Address(scheme, found["host"] or "", found["bucket"], "/".join(parts))


def is_plain_name(name: str) -> bool:
    """Whether a file of this name would lie in the folder that it is made in."""
    return name not in ("", ".", "..") and not re.search("[/\0-\x1f\x7f\ud800-\udfff]", name)
