"""Each test fails when Lightning changes a private name in _compat/lightning_strategies.py."""

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy

from lightning_memsize._compat.lightning_strategies import deepspeed_config, saves_whole


def test_deepspeeds_config_is_filled_in_once():
    """Without DeepSpeed the strategy cannot be constructed, so it gets just what this reads."""
    strategy = DeepSpeedStrategy.__new__(DeepSpeedStrategy)
    calls = []
    vars(strategy).update(config={}, _config_initialized=False, _format_config=lambda: calls.append("filled"))
    assert deepspeed_config(strategy) is deepspeed_config(strategy) is strategy.config
    assert calls == ["filled"]
    assert deepspeed_config(DDPStrategy()) is None


def test_whether_fsdp_gathers_its_checkpoints():
    assert [saves_whole(FSDPStrategy(state_dict_type=kind)) for kind in ("full", "sharded")] == [True, False]
