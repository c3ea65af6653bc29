"""One function for each source in published.json, from a row to the Job that repeats its model, batch and loop.

They run with the meta device as the default, so nothing here takes memory. Where a source does not name its GPU or
torch release, the one given here is the likeliest for its date.
"""

import dataclasses
from ast import literal_eval
from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch.demos import Transformer
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_memsize import GPU
from lightning_memsize.inputs.devices import resolve_target
from lightning_memsize.inputs.strategies import parallelism_of
from lightning_memsize.records.job import Job
from tests.benchmarks import course_model
from tests.benchmarks import language_models as lm
from tests.benchmarks.loops import Passes, Training


def job(module, batch, gpu, version, *, strategy="auto", devices=1, **options):
    target = dataclasses.replace(resolve_target(gpu), torch_version=version, cudnn_version=None, allocator_config="")
    # None of the published loops validates before it trains.
    options |= {"sanity_batches": 0}
    return Job(module, (batch,), target, parallelism=parallelism_of(strategy, devices), **options)


def tokens(*shape):
    return torch.ones(shape, dtype=torch.long, device="cpu")


def images(count, size):
    return torch.empty(count, 3, size, size), tokens(count)


def classify(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits.flatten(0, -2), batch[1].flatten()), logits


def classify_and_forget(model, batch):
    return classify(model, batch)[0], None


def last_number(row):
    return int(row["id"].rpartition("-")[2])


def atenir(row):
    optimizers = {
        "sgd": torch.optim.SGD,
        "adam": partial(torch.optim.Adam, fused=False),
        "fused": partial(torch.optim.Adam, fused=True),
    }
    model = lm.Llama(row["params"], bool(row["activation_checkpointing"]))
    optimizer = optimizers[row["id"].split("-")[1]]
    module = Training(model, lambda model, batch: (model(batch)[0], None), optimizer, empty_cache=True)
    return job(module, tokens(row["batch"], 512), "RTX A6000", (2, 6), clear_gradients_first=True)


def _hub_model(name):
    from transformers import AutoModelForCausalLM, GPT2Config, GPTNeoConfig

    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    configs = {
        "distilbert/distilgpt2": GPT2Config(n_layer=6),
        "cerebras/Cerebras-GPT-111M": GPT2Config(
            n_layer=10, n_positions=2048, activation_function="gelu", **no_dropout
        ),
        "EleutherAI/gpt-neo-125M": GPTNeoConfig(
            hidden_size=768, num_layers=12, num_heads=12, attention_types=[[["global", "local"], 6]]
        ),
    }
    return AutoModelForCausalLM.from_config(configs[name])


def _with_outputs(model, batch):
    outputs = model(**batch)
    return outputs.loss, outputs


def xmem(row):
    optimizer = getattr(torch.optim, row["optimizer"])
    if row["model"].startswith("torchvision"):
        from torchvision.models import get_model

        with torch.device("cpu"):  # RegNet works its widths out with tensors.
            model = get_model(row["model"].split()[1], **row["params"])
        module, batch = Training(model.to("meta"), classify, optimizer), images(row["batch"], 86)
    else:
        batch = {name: tokens(row["batch"], 128) for name in ("input_ids", "attention_mask", "labels")}
        batch["attention_mask"][1:, 64:] = 0
        module = Training(_hub_model(row["model"]), _with_outputs, optimizer)
    # The results leave the place of zero_grad null, which the source's loop reads as "before forward".
    return job(module, batch, row["gpu"], (2, 6), clear_gradients_first=not row.get("clears_late"))


def rasbt_vit(row):
    from torchvision.models import vit_l_16
    from torchvision.models.vision_transformer import EncoderBlock

    if row["optimizer"] is None:
        module = Passes(lambda self: self.model.half(), model=vit_l_16())
        return job(module, (), "A100-40GB", (2, 1), stage="validate")
    optimizer = torch.optim.Adam if row["optimizer"] == "Adam" else torch.optim.SGD
    batch, options = images(row["batch"], 224), dict(row["params"])
    if row["strategy"] != "single":
        blocks = {EncoderBlock}
        options.update(
            strategy=FSDPStrategy(auto_wrap_policy=blocks, activation_checkpointing_policy=blocks), devices=4
        )
    module = Training(vit_l_16(num_classes=10), classify, optimizer)
    return job(module, batch, "A100-40GB", (2, 1), precision=row["precision"], validation_batches=(batch,), **options)


def rasbt_gpt(row):
    config, variant = row["params"], row["id"].partition("/")[2]
    width, heads, length, dropout = (config[name] for name in ("d", "heads", "ctx", "dropout"))
    # Each variant adds one change to the one before it.
    spelled_out = variant in ("fp32", "fp32-fused", "bf16")
    attention = partial(lm.FusedAttention, width, heads, dropout)
    if spelled_out or variant == "bf16-native-norm":
        attention = partial(lm.BookAttention, width, heads, length, dropout, stored_mask=variant == "fp32")
    layers = (lm.SpelledOutNorm, lm.SpelledOutGelu) if spelled_out else (nn.LayerNorm, partial(nn.GELU, "tanh"))
    module = Training(
        lm.GPT(config, attention, *layers),
        classify_and_forget,
        partial(torch.optim.AdamW, fused=variant != "fp32" or None),
        cast_to=torch.bfloat16 if row["precision"] == "bf16-true" else None,
    )
    batch = tokens(row["batch"], length), tokens(row["batch"], length)
    options = {} if row["strategy"] == "single" else {"strategy": "ddp", "devices": 4}
    return job(module, batch, "A100-80GB", (2, 6), validation_batches=(batch,), clear_gradients_first=True, **options)


def lightning_docs(row):
    def forward(model, batch):
        return F.nll_loss(model(*batch), batch[1].view(-1)), None

    sharded = partial(FSDPStrategy, auto_wrap_policy={nn.TransformerEncoderLayer, nn.TransformerDecoderLayer})
    strategies = {
        "ddp": "ddp",
        "fsdp-no-shard": sharded(sharding_strategy="NO_SHARD"),
        "fsdp-full": sharded(),
        "fsdp-offload": sharded(cpu_offload=True),
    }
    module, batch = Training(Transformer(**row["params"]), forward, torch.optim.Adam), (tokens(1, 35), tokens(1, 35))
    return job(module, batch, "A100-40GB", (2, 1), strategy=strategies[row["id"].partition("/")[2]], devices=2)


def torch_zero_recipe(row):
    def forward(model, batch):
        output = model(batch[0])
        return F.mse_loss(output, batch[1]), output

    optimizer = partial(torch.optim.Adam, foreach=False)
    if row["optimizer"] != "Adam":
        optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, foreach=False)
    module = Training(nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(20))), forward, optimizer)
    batch = torch.empty(20, 2000), torch.empty(20, 2000)
    return job(module, batch, "V100-16GB", (1, 8), strategy="ddp", devices=2, clear_gradients_first=True)


def amp_recipe(row):
    def forward(model, batch):
        output = model(model.data0)
        loss = F.mse_loss(output, model.data50)
        return loss, (output, loss)

    model = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 4096))
    for index in range(100):
        model.register_buffer(f"data{index}", torch.empty(row["batch"], 4096))
    return job(Training(model, forward, torch.optim.SGD), (), "RTX 4090", (2, 7), clear_gradients_first=True)


def erees(row):
    def square(self):
        self.x.grad = None
        self.product = self.x @ self.x
        self.product.backward(self.gradient)

    if row["optimizer"] is None:
        module = Passes(square, x=nn.Parameter(torch.empty(2, 2)), gradient=torch.empty(2, 2))
        return job(module, (), "A100-80GB", (2, 0))
    config = row["params"]
    attention = partial(lm.NanoAttention, config["d"], config["heads"], config["ctx"])
    model = lm.GPT(config, attention, partial(nn.LayerNorm, bias=False), nn.GELU, bias=False, tied=True)
    batch = tokens(row["batch"], config["ctx"]), tokens(row["batch"], config["ctx"])

    def forward(model, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return classify_and_forget(model, batch)

    module = Training(model, forward, partial(torch.optim.AdamW, fused=True), zero_in_place=True)
    return job(module, batch, "A100-80GB", (2, 0))


def cs336(row):
    def forward(model, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=row["precision"] == "bf16-mixed"):
            logits = model(batch[0])
            return course_model.cross_entropy(logits, batch[1]), logits

    module = Training(course_model.CourseModel(row["params"]), forward, course_model.OutOfPlaceAdamW, empty_cache=True)
    shape = row["batch"], int(row["id"].partition("/")[2].partition("-")[0])
    return job(module, (tokens(*shape), tokens(*shape)), "A100-80GB", (2, 11), clear_gradients_first=True)


def ackaudit(row):
    from transformers import LlamaConfig, LlamaModel

    def run(self):
        self.zero_grad(set_to_none=False)
        self.model(self.tokens).last_hidden_state.sum().backward()

    model = LlamaModel(LlamaConfig(**row["params"], use_cache=False))
    card = GPU("GTX 1650", memory="4GiB", capability="7.5", multiprocessors=14)
    return job(Passes(run, model=model, tokens=tokens(row["batch"], 1024)), (), card, (2, 14))


def torchao(row):
    import timm

    model = timm.create_model(row["model"], num_classes=45, img_size=224)
    model.set_grad_checkpointing(bool(row["activation_checkpointing"]))
    module = Training(model, classify_and_forget, partial(torch.optim.AdamW, fused=True))
    card = GPU("RTX 4070 Ti SUPER", memory="16GiB", capability="8.9", multiprocessors=66)
    batch = images(row["batch"], 224)
    return job(module, batch, card, (2, 4), precision=row["precision"], clear_gradients_first=True)


def hf_bert(row):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    model = BertForSequenceClassification(BertConfig(**sizes, attn_implementation="eager"))
    if row["activation_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": True})

    def forward(model, batch):
        with torch.autocast("cuda", enabled=row["precision"] == "16-mixed"):
            return model(**batch).loss, None

    # Before torch 2.0, zero_grad kept the gradients and optimizers took one tensor at a time.
    module = Training(model, forward, partial(torch.optim.AdamW, foreach=False), zero_in_place=True)
    batch = {"input_ids": tokens(row["batch"], 512), "labels": tokens(row["batch"])}
    return job(module, batch, "V100-16GB", (1, 10), **row["params"])


def liger(row):
    def leaf(*shape, dtype=torch.bfloat16):
        return nn.Parameter(torch.empty(shape, dtype=dtype))

    def with_resident_gradient(self):
        self.layer(self.x).backward(self.gradient, retain_graph=True)

    def with_fresh_gradient(self):
        output = self.layer(self.x)
        output.backward(torch.randn_like(output), retain_graph=True)

    def with_cross_entropy(self):
        F.cross_entropy(self.layer(self.x), self.targets).backward()

    kind, size, count = row["id"].partition("/")[2].rpartition("-")[0], last_number(row), row["batch"]
    if kind == "ce":
        x = leaf(count, size, dtype=torch.float32)
        module = Passes(with_cross_entropy, x=x, targets=tokens(count), layer=nn.Identity())
    elif kind == "lmhead-ce":
        layer, unused = (lm.linear(4096, 128256).bfloat16() for _ in range(2))
        module = Passes(with_cross_entropy, layer=layer, unused=unused, x=leaf(count, 4096), targets=tokens(count))
    elif kind == "swiglu":
        module = Passes(
            with_fresh_gradient, x=leaf(count, size, 4096), layer=lm.LlamaFeedForward(4096, 11008).bfloat16()
        )
    else:
        norm, dtype = (nn.LayerNorm, torch.float32) if kind == "layernorm" else (lm.LlamaNorm, torch.bfloat16)
        x = leaf(count, size, dtype=dtype)
        module = Passes(with_resident_gradient, unused=norm(size), layer=norm(size), x=x, gradient=torch.empty_like(x))
    return job(module, (), "A100-80GB", (2, 4))


_SOURCES = (
    *(atenir, xmem, rasbt_vit, rasbt_gpt, lightning_docs, torch_zero_recipe, amp_recipe),
    *(erees, cs336, ackaudit, torchao, hf_bert, liger),
)


def _compile(how, module):
    """`how` is the row's description, such as "inductor, dynamic=True, activation_memory_budget=0.5"."""
    backend, *settings = how.split(", ")
    options = {name: literal_eval(value or "True") for name, _, value in (each.partition("=") for each in settings)}
    budget = options.pop("activation_memory_budget", 1.0)
    compiled = torch.compile(module.model.forward, backend=backend.split()[0], **options)
    module.model.forward = torch._functorch.config.patch(activation_memory_budget=budget)(compiled)


def build(row):
    source = {function.__name__: function for function in _SOURCES}[row["id"].partition("/")[0].replace("-", "_")]
    with torch.device("meta"):
        built = source(row)
    if row["compile"]:
        _compile(row["compile"], built.module)
    return built
