"""Runs with the libraries that large models are trained with. This file shares no code with the package."""

import inspect
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import BitsandbytesPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from tests.null_gpu import is_emulated

WIDTH, VOCABULARY = 1024, 8000
WORKLOADS = {}


@dataclass
class Workload:
    module: pl.LightningModule
    batch: Any
    precision: Any = "32-true"
    stage: str = "fit"
    mesh: tuple | None = None
    """The data-parallel and tensor-parallel sizes."""

    replicas: int = 1
    """Under DDP."""
    others: tuple = ()
    """Smaller batches, which take turns with `batch`."""

    @property
    def ranks(self):
        return self.mesh[0] * self.mesh[1] if self.mesh else self.replicas

    def strategy(self):
        return ModelParallelStrategy(*self.mesh) if self.mesh else "ddp" if self.replicas > 1 else "auto"


def listed_in(table, name, *args, **kwargs):
    def register(build):
        table[name] = partial(build, *args, **kwargs)
        return build

    return register


workload = partial(listed_in, WORKLOADS)


class Task(pl.LightningModule):
    def __init__(self, model, loss, optimizer=torch.optim.AdamW, configure=None):
        super().__init__()
        self.model, self.loss, self.make_optimizer, self.configure = model, loss, optimizer, configure

    def configure_model(self):
        configure, self.configure = self.configure, None
        if configure:
            configure(self)

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def configure_optimizers(self):
        return self.make_optimizer([each for each in self.parameters() if each.requires_grad])


class Inference(Task):
    def validation_step(self, batch):
        self.loss(self.model, batch)


def mean(model, batch):
    return model(batch).float().square().mean()


def own_loss(model, batch):
    return model(input_ids=batch, labels=batch, use_cache=False).loss


def tokens(rows=2, length=256):
    return torch.randint(3, VOCABULARY, (rows, length))


def mlp(depth=4, width=2048, **options):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width, **options), nn.GELU()) for _ in range(depth)))


def llama_config(**options):
    from transformers import LlamaConfig

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": 8, "num_key_value_heads": 4}
    return LlamaConfig(**{"vocab_size": VOCABULARY, "num_hidden_layers": 2, **sizes, **options})


def llama(dtype=torch.bfloat16, attention="sdpa", **options):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(llama_config(**options), dtype=dtype, attn_implementation=attention)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj", "up_proj"]))


# Tensor subclasses


@workload("torchao int8 weights", "Int8WeightOnlyConfig")
@workload("torchao int8 activations", "Int8DynamicActivationInt8WeightConfig", stage="validate")
@workload("torchao float8 weights", "Float8WeightOnlyConfig")
@workload("torchao float8 activations", "Float8DynamicActivationFloat8WeightConfig", "validate", late=True)
@workload("torchao int4 weights", "Int4WeightOnlyConfig", "validate", True, int4_packing_format="tile_packed_to_4d")
def torchao_weights(config, stage="fit", late=False, **options):
    """With `late` it is quantized in `configure_model`, since torchao does that on a GPU only."""
    from torchao import quantization

    def quantize(task):
        quantization.quantize_(task.model[1], getattr(quantization, config)(**options), device="cuda" if late else None)

    model = nn.Sequential(nn.Linear(64, 2048), mlp(bias=False).requires_grad_(False)).bfloat16()
    task = (Task if stage == "fit" else Inference)(model, mean, configure=quantize if late else None)
    if not late:
        quantize(task)
    return Workload(task, torch.randn(4096, 64, dtype=torch.bfloat16), stage=stage)


@workload("torchao float8 training")
def float8_training():
    from torchao.float8 import convert_to_float8_training

    return Workload(Task(convert_to_float8_training(mlp().bfloat16()), mean), torch.randn(4096, 2048).bfloat16())


@workload("torchao AdamW8bit", "AdamW8bit")
@workload("torchao AdamW4bit", "AdamW4bit")
@workload("torchao AdamWFp8", "AdamWFp8")
def torchao_optimizer(name):
    from torchao import optim

    return Workload(Task(mlp(), mean, getattr(optim, name)), torch.randn(256, 2048))


# bitsandbytes


def loaded(**options):
    """A Llama as `from_pretrained` leaves it: on the GPU if there is one."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    with tempfile.TemporaryDirectory() as folder:
        llama().save_pretrained(folder)
        options = {"quantization_config": BitsAndBytesConfig(**options), "dtype": torch.bfloat16, "use_kernels": False}
        return AutoModelForCausalLM.from_pretrained(folder, **options).train()


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}


@workload("QLoRA", **NF4, bnb_4bit_use_double_quant=True)
@workload("QLoRA, checkpointed", checkpointed=True, **NF4)
@workload("LoRA on 8-bit layers", load_in_8bit=True)
def qlora(checkpointed=False, **options):
    from peft import prepare_model_for_kbit_training

    model = prepare_model_for_kbit_training(loaded(**options), checkpointed, {"use_reentrant": False})
    return Workload(Task(with_lora(model), own_loss), tokens(), "bf16-mixed")


@workload("from_pretrained in configure_model", device_map={"": 0})
@workload("QLoRA in configure_model", **NF4)
def loaded_late(device_map=None, **quantization):
    from peft import prepare_model_for_kbit_training
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    folder = tempfile.TemporaryDirectory()
    llama(tie_word_embeddings=True).save_pretrained(folder.name)
    options = {"quantization_config": BitsAndBytesConfig(**quantization)} if quantization else {}

    def load(task):
        model = AutoModelForCausalLM.from_pretrained(folder.name, device_map=device_map, use_kernels=False, **options)
        task.model = (with_lora(prepare_model_for_kbit_training(model, False)) if quantization else model).train()

    return Workload(Task(None, own_loss, configure=load), tokens(), "bf16-mixed")


@workload("bitsandbytes AdamW8bit", "AdamW8bit")
@workload("bitsandbytes PagedAdamW8bit", "PagedAdamW8bit")
@workload("bitsandbytes PagedAdamW32bit", "PagedAdamW32bit")
def bitsandbytes_optimizer(name):
    from bitsandbytes import optim

    return Workload(Task(mlp(), mean, getattr(optim, name)), torch.randn(256, 2048))


class Mixing(nn.Module):
    """It trains, and starts cuBLAS, as the outliers of 8-bit layers would if the emulator had values."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, 2048))

    def forward(self, x):
        return x @ self.weight.to(x.dtype)


@workload("BitsandbytesPrecision nf4-dq", "nf4-dq", torch.bfloat16)
@workload("BitsandbytesPrecision fp4, late", "fp4", torch.bfloat16, late=True)
@workload("BitsandbytesPrecision int8", "int8", torch.float16)
def bitsandbytes_plugin(mode, dtype, late=False):
    def build(task):
        task.model = nn.Sequential(Mixing(), mlp(bias=False).requires_grad_(False))

    task = Task(None, mean, configure=build)
    if not late:
        task.configure_model()
    return Workload(task, torch.randn(512, 64), BitsandbytesPrecision(mode, dtype))


# Triton


@workload("Liger")
def liger():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = llama()
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):  # It also replaces the classes for later models.
        apply_liger_kernel_to_llama(model=model, rope=False)
    return Workload(Task(model, own_loss), tokens(4, 1024))


@workload("cut-cross-entropy")
def cut_cross_entropy():
    from cut_cross_entropy import linear_cross_entropy

    def loss(model, batch):
        return linear_cross_entropy(model.model(batch).last_hidden_state, model.lm_head.weight, batch, shift=True)

    return Workload(Task(llama(), loss), tokens(4, 1024))


# Attention


class Attending(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.layers, self.attend = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(3)), attend

    def forward(self, x):
        for layer in self.layers:
            x = x + self.attend(*layer(x).unflatten(-1, (-1, 64)).split([16, 8, 8], dim=-2)).flatten(-2)
        return x


@workload("flex_attention, compiled", compiled=True)
@workload("flex_attention, eager", compiled=False)
def flex(compiled):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    kernel = torch.compile(flex_attention) if compiled else flex_attention

    def window(batch, head, query, key):
        return (query >= key) & (query - key < 256)

    def slope(score, batch, head, query, key):
        return score + 0.01 * (key - query)

    def attend(*heads):
        length = heads[0].size(1)
        mask = create_block_mask(window, None, None, length, length, device=heads[0].device)
        return kernel(*(each.transpose(1, 2) for each in heads), slope, mask, enable_gqa=True).transpose(1, 2)

    return Workload(Task(Attending(attend), mean), torch.randn(4, 1024, WIDTH), "bf16-true")


@workload("varlen_attn")
def variable_lengths():
    from torch.nn.attention.varlen import varlen_attn

    # Older releases take grouped queries unasked.
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def attend(query, key, value):
        ends = torch.tensor([0, 100, 1124, 3000, len(query)], dtype=torch.int32, device=query.device)
        return varlen_attn(query, key, value, ends, ends, 5192, 5192, window_size=(-1, 0), **grouped)

    return Workload(Task(Attending(attend), mean), torch.randn(8192, WIDTH), "bf16-true")


@workload("jagged tensors, no attention")
def jagged():
    def loss(model, batch):
        ends = torch.tensor([0, 100, 1124, 3000, len(batch)], device=batch.device)
        return model(torch.nested.nested_tensor_from_jagged(batch, ends)).values().square().mean()

    return Workload(Task(mlp(), loss), torch.randn(8192, 2048))


# Streams, events and generators


class Offloading(torch.autograd.graph.saved_tensors_hooks):
    """Moves what backward needs to the host and back on a stream of its own."""

    def __init__(self):
        self.stream = torch.cuda.Stream()
        super().__init__(self.pack, self.unpack)

    def pack(self, tensor):
        if not tensor.is_cuda or tensor.is_leaf:
            return tensor, False
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            kept = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor.detach(), non_blocking=True)
        tensor.record_stream(self.stream)
        return kept, True

    def unpack(self, packed):
        tensor, is_offloaded = packed
        if is_offloaded:
            with self.stream:
                tensor, ready = tensor.to("cuda", non_blocking=True), torch.cuda.Event()
                ready.record()
            torch.cuda.current_stream().wait_event(ready)
            tensor.record_stream(torch.cuda.current_stream())
        return tensor


@workload("offloading on a stream", Offloading)
@workload("save_on_cpu", partial(torch.autograd.graph.save_on_cpu, pin_memory=True))
def offloading(hooks):
    def loss(model, batch):
        with hooks():
            return mean(model, batch)

    return Workload(Task(mlp(8, 1024), loss), torch.randn(8192, 1024))


@workload("seeded sampling")
def seeded_sampling():
    def sample(model, batch):
        generator = torch.Generator(device=batch.device).manual_seed(0)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(3):
            batch = model(batch) + torch.randn(batch.shape, generator=generator, device=generator.device)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return Workload(Inference(mlp(), sample), torch.randn(4096, 2048), stage="validate")


# generate()


@workload("generate")
@workload("generate, beams", num_beams=4)
@workload("generate, static cache", cache_implementation="static", disable_compile=True)
@workload("generate, scores", return_dict_in_generate=True, output_scores=True)
def generating(**options):
    def generate(model, batch):
        mask = torch.ones_like(batch)
        return model.generate(batch, attention_mask=mask, max_new_tokens=120, pad_token_id=1, **options)

    model = llama(hidden_size=256, intermediate_size=256, head_dim=128, num_key_value_heads=8, eos_token_id=None)
    if is_emulated():  # Where scores have no values, and the search would take them for final.
        model._beam_search_has_unfinished_sequences = lambda improving, finished, ended, *_, **__: not ended.all()
    return Workload(Inference(model, generate), tokens(32, 16), stage="validate")


# ModelParallelStrategy


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.enter_attention = nn.Identity()

    def forward(self, x):
        y = self.enter_attention(self.first(x))
        heads = (layer(y).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))

    def forward(self, batch):
        return self.head(self.blocks(self.embedding(batch)))


def next_token(model, batch):
    return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())


def split(task, sequence, loss):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel

    between = Shard(1) if sequence else Replicate()
    plan = {f"blocks.*.{name}": parallel.ColwiseParallel() for name in ("query", "key", "value")}
    plan |= {f"blocks.*.{name}": parallel.RowwiseParallel(output_layouts=between) for name in ("out", "down")}
    plan["blocks.*.up"] = parallel.ColwiseParallel(input_layouts=between)
    plan["embedding"] = parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    logits = Shard(-1) if loss else Replicate()
    plan["head"] = parallel.ColwiseParallel(input_layouts=between, output_layouts=logits, use_local_output=not loss)
    if sequence:
        plan |= {f"blocks.*.{name}": parallel.SequenceParallel(use_local_output=True) for name in ("first", "second")}
        gather = parallel.PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan["blocks.*.enter_attention"] = gather
    parallel.parallelize_module(task.model, task.device_mesh["tensor_parallel"], plan)
    if task.device_mesh["data_parallel"].size() > 1:
        for module in (*task.model.blocks, task.model):
            fully_shard(module, mesh=task.device_mesh["data_parallel"])


def by_class(weights):
    """An optimizer's foreach ops take either DTensors or plain tensors."""
    groups = ([each for each in weights if type(each) is kind] for kind in dict.fromkeys(map(type, weights)))
    return torch.optim.AdamW([{"params": group} for group in groups])


class LossParallel(Task):
    def training_step(self, batch):
        with torch.distributed.tensor.parallel.loss_parallel():
            return super().training_step(batch)

    def backward(self, *args, **kwargs):
        with torch.distributed.tensor.parallel.loss_parallel():
            super().backward(*args, **kwargs)


@workload("tensor parallel", (1, 4))
@workload("tensor parallel, autocast", (1, 2), precision="bf16-mixed")
@workload("sequence parallel", (1, 4), sequence=True)
@workload("loss parallel", (1, 4), sequence=True, loss=True)
@workload("tensor parallel, FSDP2", (2, 2))
@workload("loss parallel, FSDP2", (2, 2), sequence=True, loss=True, precision="bf16-true")
def tensor_parallel(mesh, sequence=False, loss=False, precision="32-true"):
    task = (LossParallel if loss else Task)(Decoder(), next_token, by_class)
    task.configure = partial(split, sequence=sequence, loss=loss)
    return Workload(task, tokens(4, 1024), precision, mesh=mesh)


class ContextParallel(Task):
    automatic_optimization = False

    def training_step(self, batch):
        from torch.distributed.tensor.experimental import context_parallel

        with context_parallel(self.device_mesh["tensor_parallel"], buffers=[batch], buffer_seq_dims=[1]):
            self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


@workload("context parallel")
def context_parallel():
    return Workload(ContextParallel(Decoder(), next_token), tokens(2, 8192), "bf16-true", mesh=(1, 4))


# Others


@workload("ctc_loss")
def ctc():
    def loss(model, batch):
        scores = model(batch).log_softmax(-1).transpose(0, 1)
        targets = torch.ones(len(batch), 60, dtype=torch.long, device=batch.device)
        return F.ctc_loss(scores, targets, [500] * len(batch), [60 - row for row in range(len(batch))])

    return Workload(Task(nn.Linear(80, 256), loss), torch.randn(32, 500, 80))


class Iterating(Task):
    def training_step(self, dataloader_iter):
        return self.loss(self.model, torch.cat([next(dataloader_iter)[0].to(self.device) for _ in range(2)]))


@workload("dataloader_iter")
def iterating():
    return Workload(Iterating(mlp(), mean), torch.randn(4096, 2048))
