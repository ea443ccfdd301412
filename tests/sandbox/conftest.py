import pytest

from tests.support.cli import Cli


@pytest.fixture(scope="session")
def new_sandbox_user(tmp_path_factory):
    """Users who share one download of the model."""
    models = tmp_path_factory.mktemp("models")

    def new(folder):
        cli = Cli(folder)
        (cli.home / "sandbox").mkdir(parents=True)
        (cli.home / "sandbox" / "models").symlink_to(models)
        return cli

    return new


@pytest.fixture
def cli(new_sandbox_user, tmp_path):
    cli = new_sandbox_user(tmp_path)
    yield cli
    cli.end_processes()
