"""Finding the credentials that a gcloud user expects to be used."""

import contextlib
import getpass
import os
import shutil
import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import google.auth
import requests
from google.auth import compute_engine, impersonated_credentials, jwt
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError, RefreshError
from google.auth.transport.requests import Request

from tpuctl import masking
from tpuctl.cloud import gcloud_config
from tpuctl.cloud.gcloud_login import GcloudCredentials
from tpuctl.errors import CredentialsError

LOGIN_HINT = "Run `gcloud auth login`, or point GOOGLE_APPLICATION_CREDENTIALS at a credentials file."
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_METADATA_SECONDS = 1.0  # google-auth's own probe takes 12 s where packets are dropped
_TOKEN_INFO = "https://oauth2.googleapis.com/tokeninfo"


@dataclass(frozen=True)
class Login:
    credentials: Credentials
    account: str | None = None
    renewal: str = "Run `gcloud auth login`."  # what to do when Google refuses them


class _GivenToken(Credentials):
    """A token that someone else keeps fresh, if anyone does."""

    def __init__(self, read: Callable[[], str], origin: str) -> None:
        Credentials.__init__(self)
        self._read = read
        self._origin = origin

    def refresh(self, request: object) -> None:
        try:
            token = self._read().strip()
        except OSError as error:
            raise RefreshError(f"{self._origin} cannot be read: {error.strerror}") from None
        if token == self.token:
            raise RefreshError(f"the token in {self._origin} is wrong or has expired")
        masking.add(token)
        self.token = token


class _Renewable(Credentials):
    def __init__(self, fetch: Callable[[], str]) -> None:
        Credentials.__init__(self)
        self._fetch = fetch

    def refresh(self, request: object) -> None:
        self.token = self._fetch()


def with_token(token: str, account: str | None) -> Login:
    renewal = "Put a fresh token in CLOUDSDK_AUTH_ACCESS_TOKEN, or unset it: it comes before any login."
    return Login(_GivenToken(lambda: token, "CLOUDSDK_AUTH_ACCESS_TOKEN"), account, renewal)


def with_renewable_token(token: str, account: str) -> Login:
    """Return a login that keeps its one token at each renewal, as the sandbox's cloud expects."""
    return Login(_Renewable(lambda: token), account)


def with_fetched_token(fetch: Callable[[], str], account: str | None) -> Login:
    """Return a login whose token is fetched at first, and again whenever Google refuses it."""
    return Login(_Renewable(fetch), account, "Check the VM's service account.")


def find_login() -> Login:
    login = _own_login()
    if not (chain := gcloud_config.setting("auth", "impersonate_service_account")):
        return login
    *delegates, target = [account.strip() for account in chain.split(",")]
    if isinstance(login.credentials, GcloudCredentials):  # it gives that account's tokens already
        return Login(login.credentials, target, login.renewal)
    delegated = [f"projects/-/serviceAccounts/{account}" for account in delegates]
    credentials = impersonated_credentials.Credentials(login.credentials, target, _SCOPES, delegated)
    return Login(credentials, target, login.renewal)


def _own_login() -> Login:
    account = gcloud_config.setting("core", "account")
    if token := os.environ.get("CLOUDSDK_AUTH_ACCESS_TOKEN"):
        return with_token(token, account)
    if token_file := gcloud_config.setting("auth", "access_token_file"):
        renewal = f"Put a fresh token in {token_file}, or unset gcloud's auth/access_token_file."
        return Login(_GivenToken(Path(token_file).read_text, token_file), account, renewal)
    named = gcloud_config.setting("auth", "credential_file_override")
    if named := named or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        renewal = (
            f"Renew {named}. GOOGLE_APPLICATION_CREDENTIALS or gcloud's settings put it before any login."
        )
        return Login(_from_file(Path(named), renewal), renewal=renewal)
    if account and (gcloud := shutil.which("gcloud")):
        return Login(GcloudCredentials(gcloud), account)
    if account and (saved := gcloud_config.folder() / "legacy_credentials" / account / "adc.json").exists():
        return Login(_from_file(saved, LOGIN_HINT), account)
    if (default := gcloud_config.folder() / "application_default_credentials.json").exists():
        renewal = "Run `gcloud auth application-default login`."
        return Login(_from_file(default, renewal), renewal=renewal)
    if account := _machine_account():
        return Login(compute_engine.Credentials(), account)
    raise CredentialsError(
        "No Google Cloud credentials were found.", f"{LOGIN_HINT} To try without: --sandbox"
    )


def account_of(login: Login, may_ask_google: bool) -> str:
    """Return the caller's e-mail address, or the local user's name where nothing tells it."""
    credentials = login.credentials
    stated = getattr(credentials, "service_account_email", None) or getattr(credentials, "account", None)
    known = login.account or stated
    if known:
        return str(known).lower()
    with contextlib.suppress(GoogleAuthError, requests.RequestException, ValueError, KeyError):
        if not credentials.valid:
            credentials.refresh(Request())
        if id_token := getattr(credentials, "id_token", None):
            return str(jwt.decode(id_token, verify=False)["email"]).lower()
        if may_ask_google:
            info = requests.post(_TOKEN_INFO, data={"access_token": credentials.token}, timeout=10)
            return str(info.json()["email"]).lower()
    return f"{getpass.getuser()}@{socket.gethostname()}"


def _from_file(path: Path, renewal: str) -> Credentials:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about untrusted files; this one is the user's own
            credentials: Credentials = google.auth.load_credentials_from_file(str(path), scopes=_SCOPES)[0]
    except (GoogleAuthError, OSError, ValueError, AttributeError) as error:
        reason = error.args[0] if isinstance(error, GoogleAuthError) else error
        raise CredentialsError(f"The credentials in {path} cannot be used: {reason}", renewal) from None
    return credentials


def _machine_account() -> str | None:
    """Return the service account of the Google Cloud machine that tpuctl runs on, if it runs on one."""
    host = os.environ.get("GCE_METADATA_HOST")
    if os.environ.get("NO_GCE_CHECK", "").lower() == "true":
        return None
    url = f"http://{host or '169.254.169.254'}/computeMetadata/v1/instance/service-accounts/default/email"
    with contextlib.suppress(requests.RequestException), requests.Session() as session:
        session.trust_env = False
        answer = session.get(url, headers={"Metadata-Flavor": "Google"}, timeout=_METADATA_SECONDS)
        if answer.ok and answer.headers.get("Metadata-Flavor") == "Google":
            return answer.text.strip()
    return None
