"""Each fix is applied for real, and its saving compared with what the CPU allocator saw."""

from collections import OrderedDict
from dataclasses import replace
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_memsize
from lightning_memsize import MemSizeCallback, MemSizeWarning, estimate
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.plan.estimator import evaluate
from lightning_memsize.plan.search.assessment import assess
from lightning_memsize.records.job import Job
from tests.plan.search.language import Block
from tests.plan.trainer.runs import Validated, dataset, scaler, trainer_with
from tests.truth import fit_peak


class Stack(pl.LightningModule):
    def __init__(self, width=32, *, fused=None, clears=False, wide=False):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(width, width)] if wide else [Block(width) for _ in range(4)])
        self.fused, self.clears = fused, clears

    def on_train_batch_start(self, batch, batch_idx):
        if self.clears:
            self.zero_grad()

    def training_step(self, x, batch_idx):
        for block in self.blocks:
            x = block(x)
        return x.sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


def advice_for(module, batch, **options):
    callback = MemSizeCallback(verbose=False, **options)
    trainer_with(callback, max_steps=0).fit(module, DataLoader(batch, len(batch)))
    return callback.estimate, {fix.title: fix for fix in callback.estimate.advice}


BATCH = torch.ones(16, 32, 32)


@pytest.fixture(scope="module")
def tight():
    required_bytes = estimate(Stack(), BATCH).required_bytes
    with pytest.warns(MemSizeWarning, match="short by"):
        advice = advice_for(Stack(), BATCH, budget=int(required_bytes * 0.5))
    return *advice, fit_peak(Stack, BATCH)


@pytest.mark.parametrize(
    ("title", "setting", "applied"),
    [
        (
            "Smaller batch",
            "batch_size=4, accumulate_grad_batches=4",
            lambda: fit_peak(Stack, BATCH[:4], accumulate_grad_batches=4),
        ),
        ("Mixed precision", 'precision="bf16-mixed"', lambda: fit_peak(Stack, BATCH, precision="bf16-mixed")),
        ("Half precision", 'precision="bf16-true"', lambda: fit_peak(Stack, BATCH, precision="bf16-true")),
    ],
)
@pytest.mark.slow
def test_the_saving_is_real(tight, title, setting, applied):
    plan, fixes, before = tight
    assert setting in fixes[title].setting
    assert plan.peak_bytes - fixes[title].peak_bytes == pytest.approx(before - applied(), rel=0.05)
    assert fixes[title].fits == (fixes[title].required_bytes <= plan.budget_bytes)


def followed(fix, module):
    """Return the module after the code of a fix has run, as in its own `__init__`."""
    exec(fix.setting, {"self": module, "lightning_memsize": lightning_memsize})
    return module


@pytest.mark.parametrize("share", [0.85, 0.6])
@pytest.mark.slow
def test_no_more_blocks_are_checkpointed_than_make_the_run_fit(share):
    with pytest.warns(MemSizeWarning, match="short by"):
        plan, fixes = advice_for(Stack(), BATCH, budget=int(share * estimate(Stack(), BATCH).required_bytes))
    fix = fixes["Checkpointing"]
    one_block_bytes = plan.required_bytes / 4
    assert fix.fits and fix.required_bytes > plan.budget_bytes - one_block_bytes
    assert fix.peak_bytes == pytest.approx(fit_peak(lambda: followed(fix, Stack()), BATCH), rel=0.02)


def test_fixes_are_ranked_and_only_those_that_apply_are_listed(tight):
    plan, fixes, _ = tight
    assert [fix.required_bytes for fix in plan.advice] == sorted(fix.required_bytes for fix in plan.advice)
    assert not {"Fused optimizer", "Bucket views", "Sharding", "Allocator"} & set(fixes)


@pytest.mark.slow
def test_a_fused_optimizer_saves_the_temporaries_of_its_step():
    batch = torch.ones(2, 256)
    plan, fixes = advice_for(Stack(256, wide=True), batch, advice=True)
    saving = fit_peak(lambda: Stack(256, wide=True), batch) - fit_peak(lambda: Stack(256, wide=True, fused=True), batch)
    assert plan.fits and plan.peak_bytes - fixes["Fused optimizer"].peak_bytes == pytest.approx(saving, rel=0.02)
    assert "Fused optimizer" not in advice_for(Stack(256, wide=True, fused=True), batch, advice=True)[1]


@pytest.mark.slow
def test_clearing_gradients_saves_them_during_forward():
    batch = torch.ones(256, 128)
    plan, fixes = advice_for(Stack(128), batch, advice=True)
    saving = fit_peak(lambda: Stack(128), batch) - fit_peak(lambda: Stack(128, clears=True), batch)
    # The new peak is in the first backward op, whose contiguous copy of an expanded gradient is about 1% of it.
    assert plan.peak_bytes - fixes["Clear gradients"].peak_bytes == pytest.approx(saving, abs=0.02 * plan.peak_bytes)


def test_a_validation_batch_that_is_too_large_is_named():
    callback = scaler(8, "warn")
    with pytest.warns(match="Use a validation batch_size=8"):
        trainer_with(callback, max_steps=0).fit(Validated(), DataLoader(dataset(), 8), DataLoader(dataset(), 64))
    assert callback.estimate.advice[0].fits


@pytest.mark.slow
def test_a_job_without_loaders_on_several_gpus():
    with torch.device("meta"):
        module = Stack(2048)
    job = Job(module, (torch.ones(8, 256, 2048),), resolve_target("T4"), parallelism=parallelism_of("ddp", 4))
    fixes = {fix.title: fix for fix in assess(evaluate(job), None, "always").estimate.advice}
    assert fixes["Sharding"].setting == "FSDPStrategy(auto_wrap_policy={Block})"
    sharding = pl.strategies.FSDPStrategy(auto_wrap_policy={Block})
    assert (
        fixes["Sharding"].peak_bytes
        == evaluate(replace(job, parallelism=parallelism_of(sharding, 4))).estimate.peak_bytes
    )
    assert "Bucket views" in fixes
    assert not any("bf16" in fix.setting for fix in fixes.values())


@pytest.mark.slow
def test_blocks_that_configure_model_builds_are_found():
    class Late(Stack):
        def __init__(self):
            super().__init__()
            self.blocks = None

        def configure_model(self):
            self.blocks = nn.ModuleList(Block(32) for _ in range(4))

    job = Job(Late(), (BATCH,), resolve_target("cpu"))
    assert "Checkpointing" in [fix.title for fix in assess(evaluate(job), None, "always").estimate.advice]


@pytest.mark.slow
def test_a_transformers_model_is_checkpointed_with_its_kv_cache_on():
    transformers = pytest.importorskip("transformers")

    class Language(pl.LightningModule):
        def __init__(self):
            super().__init__()
            config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=3, n_head=2)
            self.model = transformers.GPT2LMHeadModel(config)

        def training_step(self, ids, batch_idx):
            return self.model(ids, labels=ids).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module, ids = Language(), torch.ones(8, 32, dtype=torch.long)
    plan, fixes = advice_for(module, ids, advice=True)
    saving = fit_peak(Language, ids) - fit_peak(lambda: followed(fixes["Checkpointing"], Language()), ids)
    assert saving > plan.peak_bytes / 2
    assert plan.peak_bytes - fixes["Checkpointing"].peak_bytes == pytest.approx(saving, rel=0.02)
    assert not any("forward" in vars(part) for part in module.modules())


@pytest.mark.slow
def test_training_and_validation_are_shrunk_together():
    callback = scaler(8, "warn")
    with pytest.warns(match=r"Use batch_size=\d, accumulate_grad_batches=\d+; a validation batch_size=\d"):
        trainer_with(callback, max_steps=0).fit(Validated(), DataLoader(dataset(), 64), DataLoader(dataset(), 64))
    assert (callback.estimate.advice[0].title, callback.estimate.advice[0].fits) == ("Together", True)


def test_the_nodes_of_one_graph_are_not_offered_for_splitting():
    class Graph(nn.Linear):
        def forward(self, x, y, edges):
            return super().forward(x).tanh()[edges[0]]

    graph = {"x": torch.ones(4096, 8), "y": torch.ones(4096), "edges": torch.zeros(2, 100, dtype=torch.long)}
    titles = [fix.title for fix in estimate(Graph(8, 256), graph, advice=True).advice]
    assert titles and "Smaller batch" not in titles


@pytest.mark.slow
def test_fsdp_without_a_policy_is_given_one():
    with torch.device("meta"):
        module = Stack(2048)
    advice = estimate(module, torch.ones(2, 2048), device="T4", devices=4, strategy="fsdp", advice=True).advice
    assert "FSDPStrategy(auto_wrap_policy={Block})" in [fix.setting for fix in advice]


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [lambda head: nn.Sequential(nn.Identity(), head), lambda head: nn.Sequential(OrderedDict({"lm-head": head}))],
)
def test_advice_names_a_module_as_python_does(wrap):
    class Language(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.net = nn.Embedding(8000, 64), wrap(nn.Linear(64, 8000))

        def training_step(self, tokens):
            return nn.functional.cross_entropy(self.net(self.embedding(tokens)).flatten(0, 1), tokens.flatten())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Language()
    advice = estimate(module, torch.ones(64, 128, dtype=torch.long), device="L4", advice=True).advice
    setting = next(fix.setting for fix in advice if fix.title == "Chunked loss")
    returns_its_argument = SimpleNamespace(chunk_loss=lambda head: head)
    assert eval(setting, {"self": module, "lightning_memsize": returns_its_argument}) is module.net[-1]
