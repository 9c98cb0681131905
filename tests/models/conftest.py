import pytest

from tests.models.trained import write_folder


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("clean"))
