"""Each test fails when Lightning changes a private name in _compat/lightning_strategies.py."""

from datetime import timedelta

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, SingleDeviceStrategy

from lightning_memsize._compat.lightning_strategies import deepspeed_config, saves_whole, timeout_seconds


def test_deepspeeds_config_is_filled_in_once():
    """Without DeepSpeed the strategy cannot be constructed, so it gets just what this reads."""
    strategy = DeepSpeedStrategy.__new__(DeepSpeedStrategy)
    calls = []
    vars(strategy).update(config={}, _config_initialized=False, _format_config=lambda: calls.append("filled"))
    assert deepspeed_config(strategy) is deepspeed_config(strategy) is strategy.config
    assert calls == ["filled"]
    assert deepspeed_config(DDPStrategy()) is None


def test_the_timeout_of_the_process_group():
    strategies = [kind(timeout=timedelta(minutes=2)) for kind in (DDPStrategy, FSDPStrategy)]
    assert [timeout_seconds(strategy) for strategy in (*strategies, SingleDeviceStrategy())] == [120, 120, None]


def test_whether_fsdp_gathers_its_checkpoints():
    assert [saves_whole(FSDPStrategy(state_dict_type=kind)) for kind in ("full", "sharded")] == [True, False]
