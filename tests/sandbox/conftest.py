import pytest

from tests.support.cli import Cli


@pytest.fixture(scope="session")
def new_sandbox_user(tmp_path_factory, worker_id):
    """Users who share one download of the model."""
    own = tmp_path_factory.getbasetemp()
    models = (own if worker_id == "master" else own.parent) / "models"
    models.mkdir(exist_ok=True)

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
