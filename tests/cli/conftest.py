import json

import pytest

from lightning_memsize.cli import main
from lightning_memsize.result import Estimate
from tests.cli.scripts import write_script


@pytest.fixture
def command(capfd):
    def run(body, *options, arguments=(), package="lightning.pytorch"):
        status = main([*options, write_script(body, package), *arguments])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def planned(command):
    def run(body, *options, **keywords):
        _, out, err = command(body, "--json", *options, **keywords)
        assert out, err
        estimate = Estimate.from_dict(json.loads(out))
        assert estimate.method == "traced", estimate.notes
        return estimate

    return run
