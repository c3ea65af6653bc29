"""A case for each rule, at other shapes than the table's, with the card on which the rule shows."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

from tests.benchmarks.ops_steps import Table, channels_last, floats, integers, mask

sdpa = F.scaled_dot_product_attention
MATRIX, IMAGE = (3000, 1400), (12, 40, 72, 96)
GROUPS = defaultdict(Table)

cases = GROUPS["portable"]
cases.layer("bilinear", lambda: nn.Bilinear(96, 160, 24), (3000, 96), (3000, 160))
cases.function("affine_grid", lambda x: F.affine_grid(x, (20, 3, 300, 400)), (20, 2, 3))
cases.function("cdist.p2", torch.cdist, (3000, 100), (1400, 100))
cases.with_batch("soft_margin_loss", lambda b, x: F.soft_margin_loss(x, b), floats(*MATRIX), MATRIX)
cases.with_batch(
    "pos_weight", lambda b, x: F.binary_cross_entropy_with_logits(x, b, b[1], pos_weight=b[0]), floats(*MATRIX), MATRIX
)

cases = GROUPS["own"]
cases.function("roll", lambda x: x.roll((1, 2, 3), (1, 2, 3)), IMAGE)
cases.function("unfold", lambda x: F.unfold(x, 4, stride=2), (6, 20, 90, 120))
cases.function("fold", lambda x: F.fold(x, (90, 120), 5, padding=2), (4, 200, 10800))
cases.function("cumsum", lambda x: x.T.cumsum(1), MATRIX)
cases.function("cdist.p1", lambda x, y: torch.cdist(x, y, p=1), (3, 300, 40), (3, 500, 40))
cases.function("pdist", lambda x: F.pdist(x.float()), (400, 100))
cases.function("rfft", lambda x: torch.fft.irfft(torch.fft.rfft(x.float(), dim=2), dim=2), IMAGE)
cases.function("rfftn", lambda x: torch.fft.irfftn(torch.fft.rfftn(x.float())), IMAGE)
for name, lengths in ("lists", list), ("tensors", torch.tensor):
    cases.with_batch(
        f"ctc_loss.{name}",
        lambda b, x, lengths=lengths: F.ctc_loss(x.log_softmax(-1), b, lengths([700] * 20), lengths([150] * 20)),
        lambda: torch.randint(1, 80, (20, 150)),
        (700, 20, 80),
    )
cases.with_batch("multilabel", lambda b, x: F.multilabel_margin_loss(x, b), integers(1400, *MATRIX), MATRIX)
cases.function(
    "triangular", lambda x, y: torch.linalg.solve_triangular(x.float(), y.float(), upper=True), *[(900, 900)] * 2
)

cases = GROUPS["dense"]
cases.layer("group_norm", lambda: nn.GroupNorm(4, 96), IMAGE, call=lambda m, b, x: m(channels_last(x)))
cases.function("avg_pool2d", lambda x: F.avg_pool2d(x.mT, 2), IMAGE)
cases.function("max_pool2d", lambda x: F.max_pool2d(x.mT, 2), IMAGE)
cases.function("avg_pool3d", lambda x: F.avg_pool3d(x.mT, 2), IMAGE)
cases.function("max_pool3d", lambda x: F.max_pool3d(x.mT, 2), IMAGE)
cases.function("reflect", lambda x: F.pad(x.mT, (1, 1, 1, 1), "reflect").mT, IMAGE)
cases.function("bicubic", lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic").mT, IMAGE)

cases = GROUPS["reductions"]
cases.function("std", lambda x: x.std(0), MATRIX)
cases.function("var_mean", lambda x: torch.var_mean(x, (0, 1))[0], (30, 200, 6, 150))
cases.function("norm", lambda x: x.norm(dim=0), (9000, 500))
cases.function("max", lambda x: x.max(0).values, (9000, 500))
cases.function("pairwise_distance", F.pairwise_distance, MATRIX, MATRIX)
cases.function("amax", lambda x: x.detach().amax(0) * x[0], (9000, 500))
cases.function("count_nonzero", lambda x: x.count_nonzero(1) * x[:, 0], MATRIX)
cases.layer("batch_norm", lambda: nn.BatchNorm1d(300, affine=False), (20, 700, 300), call=lambda m, b, x: m(x.mT))
cases.layer("lstm_cell", lambda: nn.LSTMCell(100, 300), (5000, 100), call=lambda m, b, x: m(x)[0])
cases.layer("gru_cell", lambda: nn.GRUCell(100, 300), (5000, 100))
cases.layer("conv_bias", lambda: nn.Conv2d(96, 256, 1), IMAGE, call=lambda m, b, x: m(channels_last(x)))

cases = GROUPS["sorting"]
for shape in (2, 2_000_000), (50, 90_000), (700, 6000):
    cases.function(f"sort.{shape[0]}", lambda x: x.sort().values, shape)
cases.function("sort.columns", lambda x: x.sort(0).values, (6000, 700))
cases.function("topk.few", lambda x: x.topk(3).values, (9000, 500))
cases.function("topk.many", lambda x: x.topk(30_000).values, (50, 90_000))
cases.function("median", torch.median, MATRIX)

cases = GROUPS["indexing"]
cases.layer("embedding", lambda: nn.Embedding(5000, 300), call=lambda m, b: m(b), batch=integers(5000, 9000))
cases.layer("few rows", lambda: nn.Embedding(20, 300), call=lambda m, b: m(b), batch=integers(20, 9000))
cases.layer("bag", lambda: nn.EmbeddingBag(30_000, 100), call=lambda m, b: m(b), batch=integers(30_000, 9000, 50))
cases.with_batch("index", lambda b, x: x[b[0], :, b[1]], integers(96, 2, 700_000), (100, 3, 96))
cases.with_batch("masked_scatter", lambda b, x, y: x.masked_scatter(b, y), mask(*MATRIX), MATRIX, MATRIX)
cases.with_batch(
    "scattered_mean", lambda b, x: x.scatter_reduce(0, b, x, "mean").detach() * x[0], integers(3000, *MATRIX), MATRIX
)


def on_batch(name, call, batch):
    """Add a step whose peak is that of some work on the batch, where no backward pass hides a kernel's copies."""
    GROUPS["no_backward"].with_batch(name, lambda b, x: call(b).flatten()[0] * x, batch, (64,))


def after_zeros(batch):
    """Return the batch. No kernel runs on the emulator, so a count that an op reads back is what was there before."""
    _zeros = [torch.tensor([0]).to(batch.device) for _ in range(8)]
    return batch


IDS, VALUES = integers(1400, *MATRIX), floats(*MATRIX)
on_batch("index.broadcast", lambda b: b[b[:, :1], b[0]], IDS)
on_batch("index.int32", lambda b: b[0][b.int()], IDS)
on_batch("searchsorted", lambda b: torch.searchsorted(b.T, b.T), VALUES)
on_batch("bucketize", lambda b: torch.bucketize(b.T, b[0]), VALUES)
on_batch("isin", lambda b: torch.isin(b, b[0], assume_unique=True), IDS)
on_batch("multinomial.one", lambda b: b.multinomial(1), VALUES)
on_batch("multinomial.replacement", lambda b: b.multinomial(9, replacement=True), VALUES)
on_batch("normal", lambda b: torch.normal(b, 1.0), VALUES)
on_batch("poisson", lambda b: torch.poisson(b.T), VALUES)
on_batch("randperm", lambda b: torch.randperm(b.numel(), device=b.device), VALUES)
on_batch("max_norm", lambda b: F.embedding(b, torch.ones(1400, 1, device=b.device), max_norm=1.0), IDS)
on_batch("renorm", lambda b: b.view(-1, 2).renorm(2, 0, 1.0), VALUES)
on_batch("offsets", lambda b: torch.segment_reduce(b[0].float(), "sum", offsets=b.view(-1), unsafe=True), IDS)
on_batch("unique", lambda b: after_zeros(b).T.unique().sum(), IDS)
on_batch("unique.counts", lambda b: after_zeros(b).unique(return_counts=True)[1].sum(), IDS)
on_batch("unique.inverse", lambda b: after_zeros(b).unique(return_inverse=True)[1], VALUES)
on_batch("unique.bool", lambda b: after_zeros(b).unique(return_inverse=True)[1], mask(*MATRIX))
on_batch("unique.consecutive", lambda b: after_zeros(b).unique_consecutive(return_inverse=True)[1], IDS)
on_batch("argmax", lambda b: b.T.argmax(), VALUES)
on_batch("mode", lambda b: b.T.mode(0)[0], VALUES)
on_batch("kthvalue", lambda b: b.T.kthvalue(2)[0], VALUES)
on_batch("median", lambda b: b.T.median(1)[0], VALUES)
on_batch("cummax", lambda b: b.T.cummax(0)[0], VALUES)
on_batch("logcumsumexp", lambda b: b.T.logcumsumexp(0), VALUES)
on_batch("single image", lambda b: F.adaptive_avg_pool2d(b.T[None], 2), VALUES)
on_batch("channels last", lambda b: F.adaptive_avg_pool2d(channels_last(b), 2), floats(*IMAGE))
on_batch("cdist", lambda b: torch.cdist(b.T, b.T[:2], p=1), VALUES)
on_batch("nll_loss", lambda b: F.nll_loss(b.T, b[0].long()), VALUES)
on_batch("nll_loss2d", lambda b: F.nll_loss(b.T.view(70, 20, 50, 60), b.new_zeros(70, 50, 60).long()), VALUES)
for dims, shape in enumerate([(70, 20, 3000), (70, 20, 50, 60), (70, 20, 5, 10, 60)], 1):
    for name in f"adaptive_avg_pool{dims}d", f"adaptive_max_pool{dims}d":
        on_batch(name, lambda b, name=name, shape=shape: getattr(F, name)(b.T.view(shape), 2), VALUES)
    on_batch(f"exact{dims}d", lambda b, shape=shape: F.interpolate(b.T.view(shape), 2, mode="nearest-exact"), VALUES)
for mode in "bilinear", "bicubic":
    on_batch(mode, lambda b, mode=mode: F.interpolate(b.T[None, None], 300, mode=mode, antialias=True), VALUES)
on_batch("nearest", lambda b: F.interpolate(b.T[None, None], scale_factor=0.5), VALUES)

cases = GROUPS["attention"]
cases.function("three_dims", sdpa, *[(24, 700, 48)] * 3)
cases.function("one_key_head", sdpa, (6, 12, 600, 64), *[(6, 1, 600, 64)] * 2)
cases.function("short", sdpa, *[(700, 6, 30, 40)] * 3)
cases.function("few_queries", sdpa, (1, 16, 256, 128), *[(1, 16, 3000, 128)] * 2)
for width in 96, 256, 320:
    cases.with_batch(f"mask.{width}", lambda b, *x: sdpa(*x, b), mask(600, 600), *[(3, 4, 600, width)] * 3)


def beside(move):
    """Return a step whose peak is that of a move, which gets a tensor with no gradient."""

    def call(x):
        move(x.detach().repeat(4, 1))
        return x[:1]

    return call


def upload(*arguments, shape=(12_000, 1400), **options):
    return beside(lambda x: torch.zeros(shape, dtype=torch.float64).to(x.device, *arguments, **options))


cases = GROUPS["transfers"]
cases.function("download", beside(lambda x: x.cpu()), MATRIX)
cases.function("download.transposed", beside(lambda x: x.T.cpu()), MATRIX)
cases.function("download.sliced", beside(lambda x: x[:, :-1].cpu()), MATRIX)
cases.function("download.converted", beside(lambda x: x.to("cpu", torch.float64)), MATRIX)
cases.function("download.converted.transposed", beside(lambda x: x.T.to("cpu", torch.float64)), MATRIX)
cases.function("download.non_blocking", beside(lambda x: x.T.to("cpu", torch.float64, True)), MATRIX)
cases.function("upload.converted", upload(torch.float32), MATRIX)
cases.function("upload.non_blocking", upload(torch.float32, non_blocking=True), MATRIX)
cases.function("upload.reordered", upload(shape=(48, 40, 72, 96), memory_format=torch.channels_last), MATRIX)
cases.function("copy_.download", beside(lambda x: torch.empty(x.T.shape).copy_(x.T, non_blocking=True)), MATRIX)
cases.function("copy_.upload", beside(lambda x: x[:, 1:].copy_(torch.ones(1))), MATRIX)
cases.function("loss on the host", lambda x: x.cpu().double().tanh(), MATRIX)
cases.function("there and back", lambda x: x.cpu().repeat(8, 1).tanh().to(x.device)[:1], MATRIX)
