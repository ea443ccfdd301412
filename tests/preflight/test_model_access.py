import pytest

from tests.support.hub import GOOD_TOKEN, OTHER_TOKEN
from tests.support.tools import free_port
from tpuctl.errors import TpuctlError
from tpuctl.preflight.model_access import Access, check_access


def test_a_model_that_can_be_had_gives_its_commit(hub):
    public, gated = hub.publish("acme/public"), hub.publish("acme/gated", gated=True)

    assert check_access("acme/public", None, None, hub.endpoint) == Access(public)
    assert check_access("acme/gated", "main", GOOD_TOKEN, hub.endpoint) == Access(gated, needs_token=True)


@pytest.mark.parametrize(
    ("repo", "revision", "token", "says", "code"),
    [
        ("acme/gated", None, None, "there is no HF_TOKEN", 3),
        ("acme/gated", None, OTHER_TOKEN, "has no access", 3),
        ("acme/gated", None, "hf_stale", "does not accept your HF_TOKEN", 3),
        ("acme/typo", None, None, "has no model", 3),
        ("acme/typo", None, GOOD_TOKEN, "has no model", 3),
        ("acme/gated", "v9", GOOD_TOKEN, "no revision v9", 2),
    ],
)
def test_each_refusal_has_its_own_message(hub, repo, revision, token, says, code):
    hub.publish("acme/gated", gated=True)

    with pytest.raises(TpuctlError, match=says) as caught:
        check_access(repo, revision, token, hub.endpoint)
    assert caught.value.exit_code == code


def test_a_stale_token_does_not_block_a_public_model(hub):
    commit = hub.publish("acme/public")
    access = check_access("acme/public", None, "hf_stale", hub.endpoint)

    assert (access.commit, "needs none" in access.warning) == (commit, True)


def test_a_hub_that_cannot_be_asked_is_a_warning():
    access = check_access("acme/any", None, None, f"http://127.0.0.1:{free_port()}")

    assert (access.commit, "Could not check" in access.warning) == (None, True)
