"""What other callbacks add is counted, or noted."""

import lightning.pytorch as pl
import pytest

from lightning_memsize import MemSizeCallback
from tests.rehearsal.cases import Lit, mlp, rows, squared
from tests.truth import QUIET, fit_peak, loader_of


def estimate_beside(other):
    callback = MemSizeCallback(verbose=False)
    pl.Trainer(callbacks=[callback, other], max_epochs=1, **QUIET).fit(Lit(mlp(), squared), loader_of(rows(), 2))
    return callback.estimate


def test_an_averaged_model_is_counted():
    def averaging():
        return pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)

    result = estimate_beside(averaging())
    assert result.breakdown["buffers"] == sum(weight.nbytes for weight in mlp().parameters())
    assert result.peak_bytes == pytest.approx(
        fit_peak(lambda: Lit(mlp(), squared), rows(), callbacks=averaging()), 0.02
    )


def test_later_unfreezing_is_noted():
    class Unfreeze(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.net[0])

        def finetune_function(self, pl_module, epoch, optimizer):
            pass

    assert any("Unfreeze may unfreeze" in note for note in estimate_beside(Unfreeze()).notes)


def test_an_unknown_callback_is_named_and_not_rehearsed():
    class Probe(pl.Callback):
        calls = 0

        def on_train_batch_end(self, *args):
            Probe.calls += 1

    assert any(note.endswith("not counted: Probe.") for note in estimate_beside(Probe()).notes)
    assert Probe.calls == 2
