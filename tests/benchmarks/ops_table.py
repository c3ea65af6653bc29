"""The table of ops: one training step for each, at sizes where a kernel's own memory shows."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.benchmarks.ops_steps import Table, channels_last, floats, integers, mask

CASES = Table()
function, with_batch, layer = CASES.function, CASES.with_batch, CASES.layer
sdpa = F.scaled_dot_product_attention
MATRIX, SEQUENCE, HEADS = (4096, 2048), (16, 512, 1024), (8, 16, 1024, 64)
IMAGE, VOLUME = (32, 64, 64, 64), (4, 32, 32, 48, 48)

# Norms
layer("layer_norm", lambda: nn.LayerNorm(1024), SEQUENCE)
layer("layer_norm.transposed", lambda: nn.LayerNorm(512), SEQUENCE, call=lambda m, b, x: m(x.transpose(1, 2)))
layer("layer_norm.narrow", lambda: nn.LayerNorm(64), (131072, 64))
layer("rms_norm", lambda: nn.RMSNorm(1024), SEQUENCE)
layer("rms_norm.transposed", lambda: nn.RMSNorm(512), SEQUENCE, call=lambda m, b, x: m(x.transpose(1, 2)))
layer("group_norm", lambda: nn.GroupNorm(8, 64), IMAGE)
layer("group_norm.channels_last", lambda: nn.GroupNorm(8, 64), IMAGE, call=lambda m, b, x: m(channels_last(x)))
layer("batch_norm2d", lambda: nn.BatchNorm2d(64), IMAGE)
layer("batch_norm2d.channels_last", lambda: nn.BatchNorm2d(64), IMAGE, call=lambda m, b, x: m(channels_last(x)))
layer(
    "batch_norm2d.eval",
    lambda: nn.BatchNorm2d(64),
    IMAGE,
    call=lambda m, b, x: F.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias),
)
layer("batch_norm1d", lambda: nn.BatchNorm1d(2048), MATRIX)
layer("batch_norm1d.transposed", lambda: nn.BatchNorm1d(1024), SEQUENCE, call=lambda m, b, x: m(x.transpose(1, 2)))
layer("batch_norm3d", lambda: nn.BatchNorm3d(32), VOLUME)
layer("instance_norm", lambda: nn.InstanceNorm2d(64, affine=True), IMAGE)
layer("local_response_norm", lambda: nn.LocalResponseNorm(5), IMAGE)
function("normalize", lambda x: F.normalize(x, dim=-1), MATRIX)
function("vector_norm", lambda x: torch.linalg.vector_norm(x, dim=1), MATRIX)
function("cosine_similarity", lambda x, y: F.cosine_similarity(x, y), MATRIX, MATRIX)
layer("weight_norm", lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2048, 4096)), (256, 2048))
layer("spectral_norm", lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(2048, 4096)), (256, 2048))

# Losses
with_batch("cross_entropy", lambda b, x: F.cross_entropy(x, b), integers(2048, 4096), MATRIX)
with_batch(
    "cross_entropy.smoothing", lambda b, x: F.cross_entropy(x, b, label_smoothing=0.1), integers(2048, 4096), MATRIX
)
with_batch("cross_entropy.soft", lambda b, x: F.cross_entropy(x, b), floats(*MATRIX), MATRIX)
with_batch("cross_entropy.2d", lambda b, x: F.cross_entropy(x, b), integers(64, 32, 64, 64), IMAGE)
with_batch(
    "cross_entropy.2d.channels_last", lambda b, x: F.cross_entropy(channels_last(x), b), integers(64, 32, 64, 64), IMAGE
)
with_batch(
    "cross_entropy.transposed", lambda b, x: F.cross_entropy(x.transpose(1, 2), b), integers(1024, 16, 512), SEQUENCE
)
with_batch("cross_entropy.none", lambda b, x: F.cross_entropy(x, b, reduction="none"), integers(2048, 4096), MATRIX)
with_batch("nll_loss", lambda b, x: F.nll_loss(x, b), integers(2048, 4096), MATRIX)
for n in [
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy_with_logits",
    "poisson_nll_loss",
    "soft_margin_loss",
    "multilabel_soft_margin_loss",
]:
    with_batch(n, lambda b, x, n=n: getattr(F, n)(x, b), floats(*MATRIX), MATRIX)
with_batch(
    "bce_with_logits.pos_weight",
    lambda b, x: F.binary_cross_entropy_with_logits(x, b, pos_weight=b[0]),
    floats(*MATRIX),
    MATRIX,
)


def bce(b, x):
    with torch.autocast("cuda", enabled=False):
        return F.binary_cross_entropy(x.float().sigmoid(), b)


with_batch("binary_cross_entropy", bce, floats(*MATRIX), MATRIX)
with_batch("kl_div", lambda b, x: F.kl_div(x.log_softmax(-1), b, reduction="batchmean"), floats(*MATRIX), MATRIX)
function("triplet_margin_loss", F.triplet_margin_loss, MATRIX, MATRIX, MATRIX)
with_batch(
    "cosine_embedding_loss", lambda b, x, y: F.cosine_embedding_loss(x, y, b), lambda: torch.ones(4096), MATRIX, MATRIX
)
with_batch("multi_margin_loss", lambda b, x: F.multi_margin_loss(x, b), integers(2048, 4096), MATRIX)
with_batch(
    "ctc_loss",
    lambda b, x: F.ctc_loss(x.log_softmax(-1), b, [500] * 32, [100] * 32),
    lambda: torch.randint(1, 500, (32, 100)),
    (500, 32, 512),
)

# Pooling, resampling, padding
function("max_pool1d", lambda x: F.max_pool1d(x, 2), SEQUENCE)
function("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1), IMAGE)
function("max_pool2d.channels_last", lambda x: F.max_pool2d(channels_last(x), 3, 2, 1), IMAGE)
function("max_pool3d", lambda x: F.max_pool3d(x, 2), VOLUME)
function("avg_pool2d", lambda x: F.avg_pool2d(x, 2), IMAGE)
function("avg_pool1d.transposed", lambda x: F.avg_pool1d(x.transpose(1, 2), 2), SEQUENCE)
function("avg_pool3d", lambda x: F.avg_pool3d(x, 2), VOLUME)
function("adaptive_avg_pool2d.1", lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE)
function("adaptive_avg_pool2d.7", lambda x: F.adaptive_avg_pool2d(x, 7), IMAGE)
function("adaptive_max_pool2d", lambda x: F.adaptive_max_pool2d(x, 7), IMAGE)
function("adaptive_avg_pool3d", lambda x: F.adaptive_avg_pool3d(x, 7), VOLUME)
function("max_unpool2d", lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGE)
for m in ["nearest", "nearest-exact", "bilinear", "bicubic"]:
    function(f"interpolate.{m}", lambda x, m=m: F.interpolate(x, scale_factor=2, mode=m), (8, 64, 64, 64))
for m in ["nearest", "bilinear"]:
    function(
        f"interpolate.{m}.channels_last",
        lambda x, m=m: F.interpolate(channels_last(x), scale_factor=2, mode=m),
        (8, 64, 64, 64),
    )
function("interpolate.antialias", lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True), IMAGE)
function("interpolate.area", lambda x: F.interpolate(x, scale_factor=0.5, mode="area"), IMAGE)
function("interpolate.linear", lambda x: F.interpolate(x, scale_factor=2, mode="linear"), SEQUENCE)
function("interpolate.trilinear", lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"), (2, 16, 32, 32, 32))
function("grid_sample", lambda x, g: F.grid_sample(x, g), IMAGE, (32, 64, 64, 2))
function("grid_sample.align_corners", lambda x, g: F.grid_sample(x, g, align_corners=True), IMAGE, (32, 64, 64, 2))
function("grid_sample.3d", lambda x, g: F.grid_sample(x, g), VOLUME, (4, 32, 48, 48, 3))
function("affine_grid", lambda t: F.affine_grid(t, (64, 3, 256, 256)), (64, 2, 3))
for m in ["constant", "reflect", "replicate", "circular"]:
    function(f"pad.{m}", lambda x, m=m: F.pad(x, (3, 3, 3, 3), mode=m), IMAGE)
function("pad.reflect.channels_last", lambda x: F.pad(channels_last(x), (3, 3, 3, 3), mode="reflect"), IMAGE)
function("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), IMAGE)
function("pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 2), IMAGE)
function("unfold", lambda x: F.unfold(x, 3, padding=1), (8, 32, 64, 64))
function("fold", lambda x: F.fold(x, 64, 3, padding=1), (8, 288, 4096))
function("tensor.unfold", lambda x: x.unfold(1, 64, 32), MATRIX)

# Embeddings and indexing
layer("embedding", lambda: nn.Embedding(8192, 512), call=lambda m, b: m(b), batch=integers(8192, 32, 512))
layer("embedding.few", lambda: nn.Embedding(16384, 512), call=lambda m, b: m(b), batch=integers(8192, 4, 512))
layer(
    "embedding.many_narrow", lambda: nn.Embedding(100000, 16), call=lambda m, b: m(b), batch=integers(100000, 16384, 32)
)
layer("embedding.small_vocab", lambda: nn.Embedding(256, 256), call=lambda m, b: m(b), batch=integers(256, 64, 1024))
layer(
    "embedding.sparse",
    lambda: nn.Embedding(8192, 512, sparse=True),
    call=lambda m, b: m(b),
    batch=integers(8192, 32, 512),
)
for m in ["sum", "mean", "max"]:
    layer(
        f"embedding_bag.{m}",
        lambda m=m: nn.EmbeddingBag(65536, 128, mode=m),
        call=lambda m, b: m(b),
        batch=integers(65536, 16384, 32),
    )
with_batch("one_hot", lambda b, x: F.one_hot(b, 2048) * x, integers(2048, 4096), MATRIX)
with_batch("index.rows", lambda b, x: x[b], integers(4096, 8192), MATRIX)
with_batch("index.columns", lambda b, x: x[:, b], integers(2048, 4096), MATRIX)
with_batch("index.two", lambda b, x: x[b[0], b[1]], integers(2048, 2, 1 << 20), MATRIX)
with_batch("index.narrow_edges", lambda b, x: x[b], integers(50000, 500000), (50000, 16))
with_batch("index.last_token", lambda b, x: x[torch.arange(16, device=b.device), b], integers(512, 16), SEQUENCE)
with_batch("index.apart", lambda b, x: x[b[0], :, b[1]], integers(16, 2, 64), SEQUENCE)
with_batch("index.broadcast", lambda b, x: x[b[:, None], b], integers(2048, 4096), MATRIX)
with_batch("index.broadcast.frozen", lambda b, x: x.detach()[b[:, None], b].sum() * x, integers(2048, 4096), MATRIX)
with_batch("index.int32", lambda b, x: x[b.int(), b.int()], integers(2048, 1 << 22), MATRIX)
with_batch("index.int32.frozen", lambda b, x: x.detach()[b.int()].sum() * x, integers(64, 1 << 22), (64,))
with_batch(
    "index_put.broadcast", lambda b, x: x.index_put((b[:, None], b), x.new_ones(())), integers(2048, 4096), MATRIX
)
with_batch("index_select", lambda b, x: x.index_select(0, b), integers(4096, 8192), MATRIX)
with_batch("gather", lambda b, x: x.gather(1, b), integers(2048, 4096, 1024), MATRIX)
with_batch(
    "gather.expanded", lambda b, x: x.gather(1, b[..., None].expand(-1, -1, 1024)), integers(512, 16, 256), SEQUENCE
)
with_batch("take_along_dim", lambda b, x: x.take_along_dim(b, 1), integers(2048, 4096, 1024), MATRIX)
with_batch("scatter", lambda b, x, y: x.scatter(1, b, y), integers(2048, 4096, 1024), MATRIX, (4096, 1024))
with_batch("scatter_add", lambda b, x, y: x.scatter_add(1, b, y), integers(2048, 4096, 1024), MATRIX, (4096, 1024))
for m in ["amax", "mean"]:
    with_batch(
        f"scatter_reduce.{m}",
        lambda b, x, y, m=m: x.scatter_reduce(1, b, y, m),
        integers(2048, 4096, 1024),
        MATRIX,
        (4096, 1024),
    )
with_batch("index_put", lambda b, x, y: x.index_put((b,), y), integers(4096, 2048), MATRIX, (2048, 2048))
with_batch(
    "index_put.accumulate",
    lambda b, x, y: x.index_put((b,), y, accumulate=True),
    integers(4096, 2048),
    MATRIX,
    (2048, 2048),
)
with_batch("index_add", lambda b, x, y: x.index_add(0, b, y), integers(4096, 4096), MATRIX, MATRIX)
with_batch("index_copy", lambda b, x, y: x.index_copy(0, b, y), integers(4096, 2048), MATRIX, (2048, 2048))
with_batch("masked_fill", lambda b, x: x.masked_fill(b, 0), mask(*MATRIX), MATRIX)
with_batch("masked_scatter", lambda b, x, y: x.masked_scatter(b, y), mask(*MATRIX), MATRIX, MATRIX)
with_batch("where", lambda b, x, y: torch.where(b, x, y), mask(*MATRIX), MATRIX, MATRIX)
function("repeat_interleave", lambda x: x.repeat_interleave(2, 1), MATRIX)
function("repeat", lambda x: x.repeat(2, 1), MATRIX)
function("roll.2dims", lambda x: x.roll((3, 3), (1, 2)), IMAGE)
function("flip", lambda x: x.flip(1), MATRIX)
function("cat", lambda x, y: torch.cat([x, y], 1), MATRIX, MATRIX)
function("cat.mixed_dtype", lambda x, y: torch.cat([x.float(), y], 1), MATRIX, MATRIX)
function("stack.transposed", lambda x, y: torch.stack([x.T, y.T]), MATRIX, MATRIX)
function("tril", torch.tril, MATRIX)

# Work on the batch alone, where no backward pass hides a kernel's copies


def on_batch(name, call, batch):
    with_batch(f"batch.{name}", lambda b, x: call(b).flatten()[0] * x, batch, (64,))


IDS, VALUES = integers(2048, *MATRIX), floats(*MATRIX)
on_batch("searchsorted.transposed", lambda b: torch.searchsorted(b.T, b.T), VALUES)
on_batch("searchsorted.mixed_dtype", lambda b: torch.searchsorted(b[0].float(), b), IDS)
on_batch("bucketize.transposed", lambda b: torch.bucketize(b.T, b[0]), VALUES)
on_batch("isin.few", lambda b: torch.isin(b, b[0, :8]), IDS)
on_batch("isin.many", lambda b: torch.isin(b, b[0], assume_unique=True), IDS)
on_batch("histc", lambda b: b.T.histc(64, 0, 1), VALUES)
on_batch("argmax.transposed", lambda b: b.T.argmax(), VALUES)
on_batch("count_nonzero", lambda b: b.count_nonzero(1), IDS)
on_batch("any", lambda b: b.any(0), IDS)
on_batch("cumsum.mask", lambda b: (b > 0).cumsum(1), IDS)
on_batch("cumsum.flat", lambda b: b.T.flatten().cumsum(0), IDS)
on_batch("cumprod.mask", lambda b: (b > 0).cumprod(1), IDS)
on_batch("mean.dtype", lambda b: b.mean(1, dtype=torch.float32), IDS)
on_batch("multinomial.one", lambda b: b.multinomial(1), VALUES)
on_batch("multinomial.several", lambda b: b.multinomial(16), VALUES)
on_batch("multinomial.replacement", lambda b: b.multinomial(16, replacement=True), VALUES)
on_batch("bernoulli", lambda b: b.T.bernoulli(), VALUES)
on_batch("normal", lambda b: torch.normal(b, 1.0), VALUES)
on_batch("poisson", lambda b: torch.poisson(b.T), VALUES)
on_batch("randperm", lambda b: torch.randperm(b.numel(), device=b.device), VALUES)
on_batch("argsort.ids", lambda b: b.argsort(dim=0, stable=True), IDS)
on_batch("kthvalue.dim0", lambda b: b.kthvalue(5, 0)[0], VALUES)
on_batch("median.dim0", lambda b: b.median(0)[0], VALUES)
on_batch("take", lambda b: b.T.take(b.T), IDS)
on_batch("put", lambda b: b.put(b.T, b.T), IDS)
on_batch("index_select.transposed", lambda b: b.T.index_select(0, b[0]), IDS)
on_batch("index_select.strided_index", lambda b: b[0].index_select(0, b.flatten()[::2]), IDS)
on_batch("index_add.transposed", lambda b: b.T.index_add(0, b[0], b.T), IDS)
on_batch("index_fill", lambda b: b.T.index_fill(0, b[0], 1), IDS)
on_batch("gather.int32", lambda b: b.gather(1, b.int()), IDS)
on_batch("scatter.int32", lambda b: b.scatter(1, b.int(), 1), IDS)
on_batch("embedding.transposed", lambda b: F.embedding(b.T, b.new_ones(2048, 1, dtype=torch.float32)), IDS)
on_batch("where.scalars", lambda b: torch.where(b > 0, b, 0.5), IDS)
on_batch("masked_fill.broadcast", lambda b: b.masked_fill(b[0] > 0, 1), IDS)
on_batch("compare.mixed_dtype", lambda b: b > b[0].float(), IDS)
on_batch("divide.ids", lambda b: b / 2, IDS)
on_batch("floor_divide", lambda b: b.T // 2, IDS)
on_batch("isclose", lambda b: b.isclose(b[0]), VALUES)
on_batch("isfinite", lambda b: b.isfinite(), VALUES)
on_batch("diff", lambda b: b.diff(prepend=b[:, :1]), IDS)
on_batch("roll.transposed", lambda b: b.T.roll(1, 0), IDS)
on_batch("triu.transposed", lambda b: b.T.triu(), IDS)
on_batch("aminmax.transposed", lambda b: b.T.aminmax()[0], VALUES)
on_batch("max.transposed", lambda b: b.T.max(), VALUES)
on_batch("norm.dtype", lambda b: torch.linalg.vector_norm(b, dtype=torch.float64), VALUES)
on_batch("nansum", lambda b: b.nanmean(1), VALUES)
on_batch("interpolate.transposed", lambda b: F.interpolate(b.T[None, None], scale_factor=0.5), VALUES)
on_batch(
    "segment_reduce", lambda b: torch.segment_reduce(b.T, "sum", offsets=b.new_zeros(9).long(), unsafe=True), VALUES
)

# Sorting, scans, reductions
function("sort.rows", lambda x: x.sort(-1)[0], MATRIX)
function("sort.dim0", lambda x: x.sort(0)[0], MATRIX)
function("sort.long_rows", lambda x: x.sort(-1)[0], (256, 32768))
function("sort.flat", lambda x: x.flatten().sort()[0], MATRIX)
function("argsort", lambda x: x.gather(1, x.argsort(-1)), MATRIX)
function("topk.8", lambda x: x.topk(8)[0], MATRIX)
function("topk.half", lambda x: x.topk(16384)[0], (256, 32768))
function("topk.flat", lambda x: x.flatten().topk(1 << 20)[0], MATRIX)
function("kthvalue", lambda x: x.kthvalue(100)[0], MATRIX)
function("mode", lambda x: x.detach().mode(0)[0] * x[0], (1024, 8192))
function("median.dim", lambda x: x.median(1)[0], MATRIX)
function("median.all", lambda x: x.median(), MATRIX)
function("quantile", lambda x: x.float().quantile(0.9, 1), MATRIX)
function("cumsum", lambda x: x.cumsum(1), MATRIX)
function("cumsum.dim0.transposed", lambda x: x.T.cumsum(0), MATRIX)
function("cummax", lambda x: x.cummax(1)[0], MATRIX)
function("logcumsumexp", lambda x: x.logcumsumexp(1), MATRIX)
function("logsumexp", lambda x: x.logsumexp(1), MATRIX)
function("var", lambda x: x.var(0), MATRIX)
function("std", lambda x: x.std(1), MATRIX)
function("mean.dim0", lambda x: x.mean(0), MATRIX)
function("amax", lambda x: x.amax(1), MATRIX)
function("max.dim", lambda x: x.max(1)[0], MATRIX)
function("max.all", lambda x: x.max(), MATRIX)
function("bool.sum", lambda x: x.sum(1) / (x > 0).sum(1), MATRIX)

# Products
layer("linear", lambda: nn.Linear(1024, 1024), SEQUENCE)
layer("linear.transposed", lambda: nn.Linear(512, 512), SEQUENCE, call=lambda m, b, x: m(x.transpose(1, 2)))
layer("linear.sliced", lambda: nn.Linear(1024, 1024), SEQUENCE, call=lambda m, b, x: m(x[:, 1:]))
layer("bilinear", lambda: nn.Bilinear(256, 256, 64), (8192, 256), (8192, 256))
function("bmm", lambda x, y: x.bmm(y.mT), SEQUENCE, SEQUENCE)
function("bmm.strided", lambda x, y: x[..., ::2].bmm(y[..., ::2].mT), SEQUENCE, SEQUENCE)
function("bmm.expanded", lambda x, y: x.bmm(y.expand(16, -1, -1)), SEQUENCE, (1, 1024, 512))
function("baddbmm", lambda c, x, y: c.baddbmm(x, y.mT), (1, 512, 512), SEQUENCE, SEQUENCE)
function("matmul.heads", lambda x, y: x.transpose(1, 2) @ y.permute(0, 2, 3, 1), (8, 512, 8, 64), (8, 512, 8, 64))
function("matmul.broadcast", lambda x, y: x @ y, (8, 8, 512, 64), (8, 1, 64, 512))
function("einsum.attention", lambda x, y: torch.einsum("bqhd,bkhd->bhqk", x, y), (8, 512, 8, 64), (8, 512, 8, 64))
function("einsum.three", lambda x, w, y: torch.einsum("bid,de,bje->bij", x, w, y), SEQUENCE, (1024, 1024), SEQUENCE)
function("tensordot", lambda x, y: torch.tensordot(x, y, ([1], [0])), SEQUENCE, (512, 512))
function("cdist.p2", torch.cdist, (4096, 256), (2048, 256))
function("cdist.p1", lambda x, y: torch.cdist(x, y, p=1), (512, 64), (512, 64))
function("cdist.p2.small", lambda x, y: torch.cdist(x, y), (512, 20, 128), (512, 20, 128))
function("pdist", lambda x: F.pdist(x.float()), (512, 64))

# Softmax and activations
function("softmax.last", lambda x: x.softmax(-1), SEQUENCE)
function("softmax.dim1", lambda x: x.softmax(1), SEQUENCE)
function("softmax.transposed", lambda x: x.mT.softmax(-1), SEQUENCE)
function("softmax.dtype", lambda x: x.softmax(-1, dtype=torch.float32).to(x.dtype), SEQUENCE)
function("log_softmax.dim0", lambda x: x.log_softmax(0), SEQUENCE)
function("gumbel_softmax", lambda x: F.gumbel_softmax(x, hard=True), MATRIX)
for n in ["gelu", "silu", "mish", "softplus", "logsigmoid", "glu", "hardswish", "elu", "leaky_relu"]:
    function(n, getattr(F, n), MATRIX)
layer("prelu", lambda: nn.PReLU(64), IMAGE)
layer("rrelu", nn.RReLU, IMAGE)
function("dropout", lambda x: F.dropout(x, 0.1), MATRIX)
function("dropout.inplace", lambda x: F.dropout(x * 1, 0.1, inplace=True), MATRIX)
function("dropout2d", lambda x: F.dropout2d(x, 0.1), IMAGE)
function("pow", lambda x: x.pow(3), MATRIX)
function("clamp", lambda x: x.clamp(0, 1), MATRIX)
function("add.mixed_dtype", lambda x, y: x.float() + y, MATRIX, MATRIX)
function("lerp", lambda x, y: x.lerp(y, 0.3), MATRIX, MATRIX)
function("addcmul", torch.addcmul, MATRIX, MATRIX, (2048,))

# FFT
function("fft.rfft", lambda x: torch.view_as_real(torch.fft.rfft(x.float())), MATRIX)
function("fft.rfft_irfft", lambda x: torch.fft.irfft(torch.fft.rfft(x.float())), MATRIX)
function("fft.rfft.dim1", lambda x: torch.fft.irfft(torch.fft.rfft(x.float(), dim=1), dim=1), SEQUENCE)
function("fft.rfft2_irfft2", lambda x: torch.fft.irfft2(torch.fft.rfft2(x.float())), IMAGE)
function("fft.fft2", lambda x: torch.fft.fft2(x.float()).real, SEQUENCE)
function(
    "stft",
    lambda x: torch.view_as_real(
        torch.stft(x.float(), 512, 128, window=torch.hann_window(512, device=x.device), return_complex=True)
    ),
    (32, 64000),
)
function(
    "rope.complex",
    lambda x, f: torch.view_as_real(
        torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * torch.view_as_complex(f.float())
    ),
    SEQUENCE,
    (512, 512, 2),
)

# Attention
function("sdpa", sdpa, HEADS, HEADS, HEADS)
function("sdpa.causal.dropout", lambda *x: sdpa(*x, is_causal=True, dropout_p=0.1), HEADS, HEADS, HEADS)
function("sdpa.transposed", lambda *x: sdpa(*(t.transpose(1, 2) for t in x)), *[(8, 1024, 16, 64)] * 3)
with_batch("sdpa.bool_mask", lambda b, *x: sdpa(*x, attn_mask=b), mask(8, 1, 1024, 1024), HEADS, HEADS, HEADS)
with_batch(
    "sdpa.odd_length_mask", lambda b, *x: sdpa(*x, attn_mask=b), mask(8, 1, 1001, 1001), *[(8, 16, 1001, 64)] * 3
)
function("sdpa.learned_bias", lambda q, k, v, m: sdpa(q, k, v, attn_mask=m), HEADS, HEADS, HEADS, (1, 16, 1024, 1024))
function("sdpa.gqa", lambda *x: sdpa(*x, enable_gqa=True), HEADS, (8, 4, 1024, 64), (8, 4, 1024, 64))
function("sdpa.cross", sdpa, HEADS, (8, 16, 77, 64), (8, 16, 77, 64))
function("sdpa.head256", sdpa, *[(8, 4, 1024, 256)] * 3)
function("sdpa.head512", sdpa, *[(8, 1, 1024, 512)] * 3)
function("sdpa.head36", sdpa, *[(8, 16, 512, 36)] * 3)
function("sdpa.head50", sdpa, *[(8, 16, 256, 50)] * 3)
function("sdpa.3d", sdpa, *[(32, 512, 64)] * 3)
function("sdpa.short", sdpa, *[(1024, 4, 49, 32)] * 3)


def backend(k):
    def f(*x):
        with sdpa_kernel([k, SDPBackend.MATH]):
            return sdpa(*x)

    return f


for k in SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH:
    function(f"sdpa.{k.name.lower()}", backend(k), *[(4, 16, 512, 64)] * 3)


def mha():
    return nn.MultiheadAttention(1024, 16, batch_first=True, dropout=0.1)


layer("mha.weights", mha, (8, 512, 1024), call=lambda m, b, x: m(x, x, x)[0])
layer("mha.no_weights", mha, SEQUENCE, call=lambda m, b, x: m(x, x, x, need_weights=False)[0])
layer(
    "mha.padding_mask",
    mha,
    SEQUENCE,
    call=lambda m, b, x: m(x, x, x, key_padding_mask=b, need_weights=False)[0],
    batch=mask(16, 512),
)
layer("mha.cross", mha, SEQUENCE, (16, 77, 1024), call=lambda m, b, x, y: m(x, y, y, need_weights=False)[0])
layer("encoder_layer", lambda: nn.TransformerEncoderLayer(1024, 16, batch_first=True), SEQUENCE)
layer("decoder_layer", lambda: nn.TransformerDecoderLayer(1024, 16, batch_first=True), SEQUENCE, SEQUENCE)
layer("lstm_cell", lambda: nn.LSTMCell(512, 512), (8192, 512), call=lambda m, b, x: m(x, m(x))[0])
layer("gru_cell", lambda: nn.GRUCell(512, 512), (8192, 512), call=lambda m, b, x: m(x, m(x)))


# Optimizers and clipping
def mlp():
    return nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(4)])


def stepped(name, make):
    layer(f"optim.{name}", mlp, call=lambda m, b: m(b), batch=floats(8, 2048), optimizer=make)


for n in [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ASGD",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]:
    stepped(n, getattr(torch.optim, n))
for n, kw in [
    ("AdamW", {"fused": True}),
    ("AdamW", {"foreach": False}),
    ("AdamW", {"amsgrad": True}),
    ("AdamW", {"capturable": True}),
    ("Adam", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "fused": True}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("Adafactor", {"foreach": True}),
]:
    stepped(
        n + "." + "+".join(f"{k}={v}" for k, v in kw.items()), lambda p, n=n, kw=kw: getattr(torch.optim, n)(p, **kw)
    )
layer(
    "optim.SparseAdam",
    lambda: nn.Embedding(8192, 512, sparse=True),
    call=lambda m, b: m(b),
    batch=integers(8192, 32, 512),
    optimizer=lambda p: torch.optim.SparseAdam(list(p)),
)


def clipped(clip):
    class Clip(torch.optim.SGD):
        def step(self, closure=None):
            loss = closure() if closure else None
            clip(self.param_groups[0]["params"])
            super().step()
            return loss

    return Clip


stepped("clip_norm", clipped(lambda p: nn.utils.clip_grad_norm_(p, 1.0)))
stepped("clip_norm.inf", clipped(lambda p: nn.utils.clip_grad_norm_(p, 1.0, norm_type="inf")))
stepped("clip_value", clipped(lambda p: nn.utils.clip_grad_value_(p, 1.0)))
