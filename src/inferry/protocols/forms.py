"""A body's named fields, from either of HTML's two kinds of form."""

import re
from email.parser import BytesParser
from urllib.parse import parse_qsl

from inferry.core import limits
from inferry.core.errors import InvalidRequestError

Fields = dict[str, tuple[bytes, str]]  # the content of each, and its media type


def read_fields(body: bytes, content_type: str) -> Fields:
    """Those of a form. Any other body is the one field `body`."""
    media = content_type.partition(";")[0].strip().lower()
    if media == "multipart/form-data":
        return _read_multipart(body, content_type)
    if media == "application/x-www-form-urlencoded":  # which curl -d claims of anything
        if re.match(rb"\s*[\[{\"]", body):
            return {"body": (body, "application/json")}
        if re.fullmatch(rb"[\w.-]+=[!-~]*", body) and body.count(b"&") < limits.FORM_FIELDS:
            pairs = parse_qsl(body.decode(), keep_blank_values=True, encoding="latin-1")
            return {name: (value.encode("latin-1"), "") for name, value in pairs}
    return {"body": (body, media)}


def _read_multipart(body: bytes, content_type: str) -> Fields:
    boundary = re.search(r'boundary="?([^";]+)', content_type, re.IGNORECASE)
    mark = b"\r\n--" + boundary[1].encode("latin-1") if boundary else b""
    parts = (b"\r\n" + body).split(mark, limits.FORM_FIELDS + 1) if mark else []
    if len(parts) < 3 or not parts[-1].startswith(b"--"):
        raise InvalidRequestError(
            f"The form is cut off, lacks its boundary, or has over {limits.FORM_FIELDS} fields."
        )
    fields = {}
    for part in parts[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        if len(head) > limits.FORM_HEAD_BYTES:
            raise InvalidRequestError(
                f"The headers of a form's field are over {limits.FORM_HEAD_BYTES} bytes long."
            )
        headers = BytesParser().parsebytes(head.lstrip(), headersonly=True)
        name = headers.get_param("name", header="content-disposition")
        if not isinstance(name, str) or name in fields:
            raise InvalidRequestError("Each of the form's fields must have a name of its own.")
        fields[name] = content, headers.get_content_type() if "content-type" in headers else ""
    return fields
