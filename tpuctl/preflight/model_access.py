"""Asking the Hub, from the user's machine, whether a model can be had and at which commit."""

import os
from dataclasses import dataclass

from tpuctl.errors import ModelAccessError, RecipeError

_SECONDS = 15


@dataclass(frozen=True)
class Access:
    commit: str | None = None
    needs_token: bool = False
    warning: str | None = None


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def find_token() -> str | None:
    """HF_TOKEN, or the token that `hf auth login` saved."""
    if token := os.environ.get("HF_TOKEN", "").strip():
        return token
    from huggingface_hub import get_token

    return get_token()


def check_access(repo: str, revision: str | None, token: str | None, endpoint: str) -> Access:
    """Raises only where the Hub refuses plainly. Not being able to ask is a warning."""
    from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url

    page = f"{endpoint}/{repo}"
    try:
        info = HfApi(endpoint=endpoint).model_info(
            repo, revision=revision, timeout=_SECONDS, token=token or False
        )
        restricted = bool(info.gated or info.private)
        if restricted:  # a gated model's description is public, so only a file proves access
            url = hf_hub_url(repo, "config.json", revision=info.sha, endpoint=endpoint)
            try:
                get_hf_file_metadata(url, token=token or False, timeout=_SECONDS)
            except errors.EntryNotFoundError:
                return Access(info.sha, needs_token=True)
        return Access(info.sha, restricted)
    except errors.RevisionNotFoundError:
        raise RecipeError(f"{repo} has no revision {revision}.", f"Choose one at {page}/commits.") from None
    except errors.HfHubHTTPError as error:
        if token and error.response.status_code == 401:
            return _without_token(repo, revision, endpoint)
        if isinstance(error, errors.GatedRepoError):
            lack = "your HF_TOKEN has no access to it" if token else "there is no HF_TOKEN"
            hint = f"Accept its licence at {page}, then export HF_TOKEN or run `hf auth login`."
            raise ModelAccessError(f"{repo} is gated, and {lack}.", hint) from None
        if isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code == 401:
            hint = "Check serve.model. A private model needs an HF_TOKEN that can read it."
            raise ModelAccessError(f"The Hub has no model {repo}, or it is private.", hint) from None
        reason = f"HTTP {error.response.status_code}"
    except Exception as error:  # the HTTP library's own errors, which change with the Hub client's version
        reason = type(error).__name__
    return Access(warning=f"Could not check {repo} on the Hub ({reason}). The VM will try.")


def _without_token(repo: str, revision: str | None, endpoint: str) -> Access:
    try:
        access = check_access(repo, revision, None, endpoint)
    except ModelAccessError:
        hint = f"Make a new one at {endpoint}/settings/tokens."
        raise ModelAccessError(f"The Hub does not accept your HF_TOKEN, which {repo} needs.", hint) from None
    warning = access.warning or f"The Hub does not accept your HF_TOKEN. {repo} is public and needs none."
    return Access(access.commit, warning=warning)
