"""Asking the Hub, from the user's machine, whether a model can be had, at which commit, and its shape."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from tpuctl.agent.model_files import ADAPTER_CONFIG
from tpuctl.errors import ModelAccessError, RecipeError
from tpuctl.preflight.check import Check
from tpuctl.preflight.known_models import is_known_to_be_gated
from tpuctl.preflight.model_facts import ModelFacts, read_facts

SECONDS = 10
_LOGIN = "Export HF_TOKEN, or run `hf auth login`."


@dataclass(frozen=True)
class Access:
    check: Check
    commit: str | None = None
    needs_token: bool = False
    facts: ModelFacts | None = None
    only_an_adapter: bool = False


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def find_token() -> str | None:
    """Return HF_TOKEN, or else the token that `hf auth login` saved."""
    if token := os.environ.get("HF_TOKEN", "").strip():
        return token
    from huggingface_hub import get_token

    return get_token()


def could_not_check(repo: str, reason: str, token: str | None) -> Access:
    if os.path.isfile(f"{repo}/config.json"):
        return Access(_left_to_the_vm(repo, reason, f"For the folder of that name, write ./{repo}"))
    hint = "It is known to be gated: export HF_TOKEN or run `hf auth login`."
    return Access(_left_to_the_vm(repo, reason, hint if is_known_to_be_gated(repo) and not token else None))


def check_access(repo: str, revision: str | None, token: str | None, endpoint: str) -> Access:
    """Ask the Hub whether the model can be downloaded. The check fails only on a plain refusal."""
    from huggingface_hub import errors

    page = f"{endpoint}/{repo}"
    try:
        return _read(repo, revision, token, endpoint)
    except errors.RevisionNotFoundError:
        message = f"{repo} has no revision {revision}."
        return Access(Check("access", "fail", message, f"Choose one at {page}/commits.", RecipeError))
    except errors.HfHubHTTPError as error:
        host = _host_of(str(error.response.url))
        # A mirror may pass a request on to the Hub, whose verdict on one with no token stands.
        was_redirected = host != _host_of(endpoint)
        if was_redirected and (token or "X-Error-Code" not in error.response.headers):
            reason = f"it redirects to {host}, which answered HTTP {error.response.status_code}"
            return Access(_left_to_the_vm(repo, reason))  # that host never gets the token
        if token and error.response.status_code == 401:
            return _without_token(repo, revision, endpoint)
        if isinstance(error, errors.GatedRepoError):
            lack = "your HF_TOKEN has no access to it" if token else "there is no HF_TOKEN"
            hint = f"Accept its licence at {page}, then export HF_TOKEN or run `hf auth login`."
            return _refused(f"{repo} is gated, and {lack}.", hint)
        if isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code == 401:
            hint = "Check serve.model. A private model needs an HF_TOKEN that can read it."
            if os.path.isdir(repo):
                hint = f"For the folder of that name, write ./{repo}"
            return _refused(f"The Hub has no model {repo}, or it is private.", hint)
        said = error.response.headers.get("X-Error-Message", "").rstrip(".")
        reason = f"{host} answered HTTP {error.response.status_code}" + (f": {said}" if said else "")
        return could_not_check(repo, reason, token)
    except Exception as error:  # the HTTP library's own errors, which change with the Hub client's version
        return could_not_check(repo, type(error).__name__, token)


def check_token(token: str | None, endpoint: str) -> Check:
    from huggingface_hub import HfApi, errors

    if not token:
        message = "There is no Hugging Face token. Only gated and private models need one."
        return Check("hub", "warning", message, _LOGIN)
    try:
        user = HfApi(endpoint=endpoint).whoami(token)
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 401:
            hint = f"Make a new one at {endpoint}/settings/tokens. {_LOGIN}"
            return Check("hub", "warning", "The Hub does not accept your token.", hint)
        return Check.not_made("hub", f"your token on the Hub (HTTP {error.response.status_code}).")
    except Exception as error:
        return Check.not_made("hub", f"your token on the Hub ({type(error).__name__}).")
    return Check("hub", "pass", f"The Hub accepts your token, as {user.get('name')}.")


def _read(repo: str, revision: str | None, token: str | None, endpoint: str) -> Access:
    from huggingface_hub import HfApi

    info = HfApi(endpoint=endpoint).model_info(
        repo, revision=revision, timeout=SECONDS, token=token or False, files_metadata=True
    )
    restricted = bool(info.gated or info.private)
    # A gated model's description is public, so only a file proves access.
    read = functools.partial(_json_file, repo, info.sha, token, endpoint)
    config = read("config.json")
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    weights = [name for name in sizes if name.endswith(".safetensors") and "/" not in name]
    weights = [name for name in weights if not name.startswith("consolidated")] or weights
    facts = read_facts(
        config,
        info.safetensors.total if info.safetensors else None,
        sum(map(sizes.__getitem__, weights)) or None,
        lambda name: read(name) if name in sizes else None,
    )
    kind = "your token has access" if restricted else "public"
    check = Check("access", "pass", f"{repo} at {str(info.sha)[:8]}: {kind}.")
    return Access(check, info.sha, restricted, facts, config is None and ADAPTER_CONFIG in sizes)


def _json_file(repo: str, commit: str | None, token: str | None, endpoint: str, name: str) -> Any:
    """Return one of the model's JSON files, or None. It leaves the user's Hub cache untouched."""
    from huggingface_hub import errors, get_session, hf_hub_url, hf_raise_for_status

    url = hf_hub_url(repo, name, revision=commit, endpoint=endpoint)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    reply = get_session().get(url, headers=headers, timeout=SECONDS, follow_redirects=True)
    try:
        hf_raise_for_status(reply)
        return reply.json()
    except (errors.EntryNotFoundError, ValueError):
        return None


def _host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower().removesuffix(":443").removesuffix(":80")


def _left_to_the_vm(repo: str, reason: str, hint: str | None = None) -> Check:
    return Check.not_made("access", f"{repo} on the Hub ({reason}). The VM will try.", hint)


def _refused(message: str, hint: str) -> Access:
    return Access(Check("access", "fail", message, hint, ModelAccessError))


def _without_token(repo: str, revision: str | None, endpoint: str) -> Access:
    access = check_access(repo, revision, None, endpoint)
    hint = f"Make a new one at {endpoint}/settings/tokens."
    if access.check.error is ModelAccessError:
        return _refused(f"The Hub does not accept your HF_TOKEN, which {repo} needs.", hint)
    if access.check.status != "pass":
        return access
    message = f"The Hub does not accept your HF_TOKEN. {repo} is public and needs none."
    return replace(access, check=Check("access", "warning", message, hint))
