"""A small language model under Fabric, transformers' Trainer, torchrun or spawn: the first argument says which."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

HOW, *ON = sys.argv[1:]
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 4}
CONFIG = LlamaConfig(vocab_size=8192, use_cache=False, **SIZES)
SAMPLES = [dict.fromkeys(("input_ids", "labels"), torch.ones(128, dtype=torch.long))] * 96


def with_fabric():
    import lightning

    strategy = lightning.fabric.strategies.FSDPStrategy(auto_wrap_policy={LlamaDecoderLayer}) if "fsdp" in ON else ON[1]
    fabric = lightning.Fabric(
        accelerator="cuda", devices=int(os.environ.get("WORLD_SIZE", 1)), precision=ON[0], strategy=strategy
    )
    fabric.launch()
    with fabric.init_module():
        model = LlamaForCausalLM(CONFIG)
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    for index, batch in enumerate(fabric.setup_dataloaders(DataLoader(SAMPLES, 4))):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(model(**batch).loss)
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


def with_transformers():
    from transformers import Trainer, TrainingArguments

    options = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 24, "max_steps": 6}
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, bf16=True, report_to=[], **options
    )
    trainer = Trainer(LlamaForCausalLM(CONFIG), arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:])
    trainer.train()
    trainer.save_model("final")


def with_ranks(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    torch.cuda.set_device(rank)
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    model = LlamaForCausalLM(CONFIG)
    if "fsdp" in ON:
        model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({LlamaDecoderLayer}), device_id=rank)
    elif "fsdp2" in ON:
        for module in (*model.model.layers, model):
            fully_shard(module)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(SAMPLES, 4, sampler=torch.utils.data.DistributedSampler(SAMPLES)):
        loss = model(**{name: tensor.to(rank) for name, tensor in batch.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss)


if __name__ == "__main__":
    if HOW == "spawn":
        torch.multiprocessing.spawn(with_ranks, nprocs=2)
    elif HOW == "torchrun":
        with_ranks(int(os.environ["LOCAL_RANK"]))
    else:
        {"fabric": with_fabric, "transformers": with_transformers}[HOW]()
