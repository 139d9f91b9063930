import pytest

from tests.support import toy
from tests.support.processes import run


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An undisturbed toy run with the given overrides and rank count, made once. Tests must not change it."""
    runs = {}

    def undisturbed(*overrides, ranks=1):
        if (overrides, ranks) not in runs:
            run_dir = tmp_path_factory.mktemp("reference")
            run(*toy.train(run_dir, *overrides), ranks=ranks)
            runs[overrides, ranks] = run_dir
        return runs[overrides, ranks]

    return undisturbed


@pytest.fixture
def command(capsys):
    """Run the command line in this process; checks its exit code and returns what it printed."""
    from engines.main import main

    def call(*arguments, code=0):
        capsys.readouterr()
        result = main([str(word) for word in arguments])
        printed = "".join(capsys.readouterr())
        assert result == code, printed
        return printed

    return call
