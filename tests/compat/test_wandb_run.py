"""This fails when W&B changes the private name in _compat/wandb_run.py."""

from unittest import mock

import pytest

from lightning_memsize._compat.wandb_run import step_of
from tests.monitor.test_trackers import wandb  # noqa: F401


@pytest.mark.slow
def test_the_step_is_wandbs_own_and_is_read_without_its_service(wandb):  # noqa: F811
    with wandb.init(mode="offline", settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)) as run:
        for options in ({}, {"commit": False}, {"step": 5}, {"commit": True}):
            run.log({"value": 1}, **options)
            public_step = run.step
            with mock.patch.object(type(run), "step", property(pytest.fail)):
                assert step_of(run) == public_step
