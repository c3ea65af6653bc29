"""Running out of memory in two real processes, over gloo on loopback."""

from pathlib import Path

import pytest
import torch.distributed.fsdp

from tests.plan.trainer.test_ranks import launch

SCRIPT = Path(__file__).with_name("ranks.py")
CAN_RESET_FSDP2 = hasattr(torch.distributed.fsdp.FSDPModule, "reset_iter_state")


@pytest.mark.slow
def test_under_ddp_each_rank_recovers_alone(tmp_path):
    for rank in launch(tmp_path, [SCRIPT, "ddp"]):
        for name, result in rank.items():
            assert result["difference"] is None, name
            assert result["raised"] >= 5 and not any("differ" in text for text in result["warned"]), name


@pytest.mark.slow
def test_a_spare_micro_batch_that_fails_adds_nothing_to_the_gradient(tmp_path):
    first, second = launch(tmp_path, [SCRIPT, "spare"])
    assert first["sizes"][:3] == [4, 4, 4]
    assert first["difference"] is None and second["difference"] is None


@pytest.mark.slow
def test_ranks_that_keep_step_leave_out_a_micro_batch_with_no_tokens_and_say_so(tmp_path):
    ranks = launch(tmp_path, [SCRIPT, "no tokens"])
    assert [rank["difference"] for rank in ranks] == [None, None]
    assert [any("no token to learn from" in text for text in rank["warned"]) for rank in ranks] == [False, True]


@pytest.mark.parametrize("kind", ["gathering", "fsdp2"])
@pytest.mark.slow
def test_ranks_that_keep_step_recover_together_or_all_fail_with_the_reason(tmp_path, kind):
    if kind == "fsdp2" and not CAN_RESET_FSDP2:
        pytest.skip("this torch cannot reset FSDP2")
    first, second = launch(tmp_path, [SCRIPT, kind])
    assert first["together"] == second["together"] and first["together"]["difference"] is None
    assert max(first["together"]["sizes"][2:]) <= 10
    assert second["alone"]["type"] == "OutOfMemoryError"
    for rank in (first, second):
        assert any("did not run out at the same point" in note for note in rank["alone"]["notes"])


@pytest.mark.slow
@pytest.mark.skipif(not CAN_RESET_FSDP2, reason="this torch cannot reset FSDP2")
def test_ranks_fail_with_the_reason_where_recovery_would_lose_unreduced_gradients(tmp_path):
    for rank in launch(tmp_path, [SCRIPT, "holding back"]):
        assert any("gradients that it has not reduced yet" in note for note in rank["notes"])
