"""From Triton's ways of giving credentials to obstore's settings.

What is left out here, obstore finds by itself: the clouds' usual variables, and then the identity
of the pod or the machine.
"""

import configparser
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.paths import user_path
from inferry.core.text import decode
from inferry.repository.stores.address import Address

T = TypeVar("T")

_FILE_VARIABLE = "TRITON_CLOUD_CREDENTIAL_PATH"


class _S3Entry(msgspec.Struct, forbid_unknown_fields=True):
    key_id: str = ""
    secret_key: str = ""
    session_token: str = ""
    region: str = ""
    profile: str = ""


class _AzureEntry(msgspec.Struct, forbid_unknown_fields=True):
    account_str: str = ""
    account_key: str = ""


class _CredentialFile(msgspec.Struct, forbid_unknown_fields=True):
    """Each store's entries, by the start of the addresses that they are for."""

    s3: dict[str, _S3Entry] = msgspec.field(default_factory=dict)
    gs: dict[str, str] = msgspec.field(default_factory=dict)
    azure: dict[str, _AzureEntry] = msgspec.field(default_factory=dict, name="as")


def store_settings(address: Address) -> dict[str, Any]:
    """Keyword arguments for obstore's class of that store."""
    file = _read_credential_file()
    if address.scheme == "s3":
        return _s3(address, _entry_for(address, file.s3) if file else _s3_variables())
    if address.scheme == "gs":
        key_file = _entry_for(address, file.gs) if file else ""
        return {"application_credentials": str(user_path(key_file))} if key_file else {}
    variables = (os.environ.get(f"AZURE_STORAGE_{name}", "") for name in ("ACCOUNT", "KEY"))
    return _azure(address, _entry_for(address, file.azure) if file else _AzureEntry(*variables))


def _read_credential_file() -> _CredentialFile | None:
    if not (name := os.environ.get(_FILE_VARIABLE)):
        return None
    try:
        return msgspec.json.decode(_read_text(user_path(name)), type=_CredentialFile)
    except msgspec.DecodeError as error:
        raise LoadError(f"{name}, which {_FILE_VARIABLE} names, is faulty: {error}.") from None


def _entry_for(address: Address, entries: dict[str, T]) -> T:
    starts = [start for start in entries if f"{address}/".startswith(start)]
    if not starts:
        raise LoadError(
            f"The file that {_FILE_VARIABLE} names has no credentials for {address}. Under "
            f'"{address.scheme}", add them for that address, or for "", which matches any.'
        )
    return entries[max(starts, key=len)]


def _s3_variables() -> _S3Entry:
    names = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
    return _S3Entry(*(os.environ.get(f"AWS_{name}", "") for name in names))


def _s3(address: Address, entry: _S3Entry) -> dict[str, Any]:
    if bool(entry.key_id) != bool(entry.secret_key):
        raise LoadError(
            f"The credentials for {address} need both a key's id and its secret: "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or key_id and secret_key in the file."
        )
    keys = entry if entry.key_id else _aws_profile(entry.profile)
    settings: dict[str, Any] = {}
    if keys.key_id:
        # As plain settings, they would be mixed with a session token from the environment.
        settings["credential_provider"] = lambda: {
            "access_key_id": keys.key_id,
            "secret_access_key": keys.secret_key,
            "token": keys.session_token or None,
            "expires_at": None,
        }
    of_variables = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if region := entry.region or of_variables or keys.region:
        settings["region"] = region
    if address.host:
        settings["endpoint"] = address.host if "://" in address.host else f"http://{address.host}"
        if "AWS_ENDPOINT_URL_S3" in os.environ:  # which would win
            settings["aws_endpoint_url_s3"] = settings["endpoint"]
    return settings


def _aws_profile(name: str) -> _S3Entry:
    """Of the files that `aws configure` writes."""
    asked = name or os.environ.get("AWS_PROFILE", "")
    name = asked or "default"
    fields = _ini_section("AWS_CONFIG_FILE", "config", f"profile {name}", name)
    fields |= _ini_section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name)
    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region")
    entry = _S3Entry(*(fields.get(each, "") for each in names))
    if asked and not (entry.key_id and entry.secret_key):
        raise LoadError(
            f"The AWS profile {quote(name)} is missing, or holds no keys. For one that signs in or "
            'takes a role, run: eval "$(aws configure export-credentials --format env)"'
        )
    return entry


def _ini_section(variable: str, usual_name: str, *titles: str) -> dict[str, str]:
    file = user_path(os.environ.get(variable) or f"~/.aws/{usual_name}")
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(_read_text(file) if os.path.isfile(file) else "")  # noqa: PTH113
    except configparser.Error:  # whose message would quote a line
        raise LoadError(f"{file} must have only [PROFILE] and NAME = VALUE lines.") from None
    return next((dict(parser[title]) for title in titles if title in parser), {})


def _azure(address: Address, entry: _AzureEntry) -> dict[str, Any]:
    account = address.host.partition(".")[0]
    if entry.account_key and entry.account_str.lower() not in ("", account.lower()):
        raise LoadError(
            f"The Azure key is for the account {quote(entry.account_str)}, and {address} is in "
            f"{quote(account)}. For several accounts, use {_FILE_VARIABLE}."
        )
    key = {"account_key": entry.account_key} if entry.account_key else {}
    return {"account_name": account, **key}


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            content = opened.read(limits.CONFIG_BYTES + 1)
        if len(content) > limits.CONFIG_BYTES:
            raise LoadError(f"{file} is over the limit of {limits.CONFIG_BYTES} bytes.")
        return decode(content)
    except OSError as error:
        raise LoadError(f"Can't read the credentials in {file}: {error.strerror}.") from None
    except InvalidRequestError as error:
        raise LoadError(f"{file}: {error}") from None
