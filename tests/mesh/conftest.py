import pytest

from data.mesh.body_files import Bodies
from tests.mesh.stand_ins import write_public_sets, write_smpl


@pytest.fixture(scope="session")
def anny():
    return Bodies()


@pytest.fixture(scope="session")
def smpl_dir(tmp_path_factory):
    return write_smpl(tmp_path_factory.mktemp("smpl_data"))


@pytest.fixture(scope="session")
def smpl(smpl_dir):
    return Bodies(smpl_dir)


@pytest.fixture(scope="session")
def public_root(tmp_path_factory):
    return write_public_sets(tmp_path_factory.mktemp("public_sets"))
