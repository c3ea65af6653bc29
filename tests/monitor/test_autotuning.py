"""`cudnn.benchmark` tries its algorithms on each new shape, in a workspace of up to all that is free."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback, is_rehearsing
from tests.plan.trainer.runs import Net, batch_of, memsize_warnings, trainer_with


@pytest.mark.cuda(mib=4096)
@pytest.mark.parametrize("is_autotuned", [True, False])
def test_its_workspace_is_held_against_neither_the_budget_nor_the_prediction(is_autotuned, capsys):
    class Tunes(Net):
        shapes = frozenset()

        def loss(self, batch):
            if not is_rehearsing() and batch[0].shape not in self.shapes:
                self.shapes |= {batch[0].shape}
                torch.empty(2500 << 20, dtype=torch.uint8, device=self.device)
                torch.cuda.empty_cache()
            return super().loss(batch)

    batches = DataLoader([batch_of(8)] * 5 + [batch_of(4)] * 3, batch_size=None)
    trainer = trainer_with(MemSizeCallback(budget="50%"), accelerator="cuda", devices=1, benchmark=is_autotuned)
    with memsize_warnings() as warned:
        trainer.fit(Tunes(), batches)
    assert bool(warned) is not is_autotuned
    assert ("2.4" in capsys.readouterr().out.rpartition("Fits")[2].partition("\n")[2]) is not is_autotuned
