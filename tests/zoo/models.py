"""Small instances of other people's models. Each builder returns a function that makes the module, and a batch."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.rehearsal.cases import Lit

MODELS = {}


def model(name, tolerance=0.01):
    return lambda build: MODELS.setdefault(name, (build, tolerance))[0]


def own_loss(module, batch):
    return module.net(**batch).loss


def text(count=8, length=64):
    ids = torch.randint(5, 500, (count, length))
    mask = torch.ones_like(ids)
    mask[0, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def classified_text():
    return {**text(), "labels": torch.randint(2, (8,))}


def images(size=64):
    return {"pixel_values": torch.randn(8, 3, size, size), "labels": torch.randint(2, (8,))}


def boxes(count):
    corner = torch.rand(count, 2) * 0.4 + 0.2
    return torch.cat([corner, torch.full((count, 2), 0.2)], dim=1)


ENCODER = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
ENCODER |= {"num_attention_heads": 4}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
SEQ2SEQ = {"vocab_size": 500, "d_model": 128, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 256}
SEQ2SEQ |= {"decoder_ffn_dim": 256, "encoder_attention_heads": 4, "decoder_attention_heads": 4, "pad_token_id": 1}
SEQ2SEQ |= {"decoder_start_token_id": 2, "bos_token_id": 0, "eos_token_id": 2}
VISION = {key: value for key, value in ENCODER.items() if key != "vocab_size"} | {"image_size": 64, "patch_size": 8}
SPEECH = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 16}

TRANSFORMERS = {
    "BertForMaskedLM": (ENCODER, text),
    "RobertaForSequenceClassification": (ENCODER, classified_text),
    "DistilBertForMaskedLM": ({"vocab_size": 500, "dim": 128, "hidden_dim": 256, "n_layers": 2, "n_heads": 4}, text),
    "DebertaV2ForSequenceClassification": (
        {**ENCODER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 32},
        classified_text,
    ),
    "AlbertForMaskedLM": (ENCODER, text),
    "ModernBertForMaskedLM": ({**ENCODER, "pad_token_id": 0}, text),
    "LongformerForMaskedLM": ({**ENCODER, "attention_window": 16}, text),
    "GPT2LMHeadModel": ({"vocab_size": 500, "n_embd": 128, "n_layer": 2, "n_head": 4}, text),
    "GPTNeoXForCausalLM": (ENCODER, text),
    "OPTForCausalLM": ({**ENCODER, "ffn_dim": 256, "word_embed_proj_dim": 128}, text),
    "BloomForCausalLM": ({"vocab_size": 500, "hidden_size": 128, "n_layer": 2, "n_head": 4}, text),
    "FalconForCausalLM": (ENCODER, text),
    "LlamaForCausalLM": (DECODER, text),
    "MistralForCausalLM": ({**DECODER, "sliding_window": 32}, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Gemma2ForCausalLM": (DECODER, text),
    "Phi3ForCausalLM": (DECODER, text),
    "MambaForCausalLM": ({"vocab_size": 500, "hidden_size": 64, "num_hidden_layers": 2}, lambda: text(4, 32)),
    "T5ForConditionalGeneration": (
        {"vocab_size": 500, "d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
        text,
    ),
    "BartForConditionalGeneration": (SEQ2SEQ, text),
    "WhisperForConditionalGeneration": (
        {**SEQ2SEQ, "max_source_positions": 100},
        lambda: {"input_features": torch.randn(4, 80, 200), "labels": text(4, 32)["labels"]},
    ),
    "Wav2Vec2ForCTC": (
        {**ENCODER, **SPEECH, "layerdrop": 0.0},
        lambda: {"input_values": torch.randn(4, 4000), "labels": text(4, 12)["labels"]},
    ),
    "ViTForImageClassification": (VISION, images),
    "ViTMAEForPreTraining": (
        {**VISION, "decoder_hidden_size": 64, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 128},
        lambda: {"pixel_values": images()["pixel_values"]},
    ),
    "SwinForImageClassification": (
        {"image_size": 64, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
        images,
    ),
    "ConvNextForImageClassification": ({"hidden_sizes": [32, 64, 96, 128], "depths": [1, 1, 1, 1]}, images),
    "CLIPModel": (
        {"text_config": {**ENCODER, "eos_token_id": 2}, "vision_config": VISION},
        lambda: {"input_ids": text()["input_ids"], "pixel_values": images()["pixel_values"], "return_loss": True},
    ),
}
# Shapes in these depend on the weights.
ROUTED = {
    "MixtralForCausalLM": ({**DECODER, "num_local_experts": 4}, text),
    "Qwen3MoeForCausalLM": (
        {**DECODER, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        text,
    ),
    "YolosForObjectDetection": (
        {**VISION, "image_size": [64, 64], "num_detection_tokens": 20},
        lambda: {
            "pixel_values": images()["pixel_values"],
            "labels": [{"class_labels": torch.randint(2, (3,)), "boxes": boxes(3)} for _ in range(8)],
        },
    ),
}


def from_transformers(name, options, batch):
    import transformers

    cls = getattr(transformers, name)
    return lambda: Lit(cls(cls.config_class(**copy.deepcopy(options))), own_loss), batch()


for table, tolerance in ((TRANSFORMERS, 0.01), (ROUTED, 0.10)):
    for name, (options, batch) in table.items():
        model(f"transformers {name}", tolerance)(functools.partial(from_transformers, name, options, batch))


def from_timm(name, size):
    import timm

    def step(module, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1])

    def make():
        return Lit(timm.create_model(name, num_classes=10, drop_path_rate=0.1), step)

    return make, (torch.randn(8, 3, size, size), torch.randint(10, (8,)))


for name, size in (("resnet18", 96), ("efficientnet_b0", 96), ("vit_tiny_patch16_224", 224), ("mobilevit_xxs", 128)):
    model(f"timm {name}")(functools.partial(from_timm, name, size))


@model("lightly SimCLR")
def simclr():
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead

    def step(module, batch):
        return module.net["loss"](*(module.net["head"](view) for view in batch))

    def make():
        return Lit(nn.ModuleDict({"head": SimCLRProjectionHead(256, 512, 128), "loss": NTXentLoss()}), step)

    return make, (torch.randn(512, 256), torch.randn(512, 256))


@model("lightly MoCo")
def moco():
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import update_momentum

    def step(module, batch):
        update_momentum(module.net["query"], module.net["key"], m=0.99)
        return module.net["loss"](module.net["query"](batch[0]), module.net["key"](batch[1]).detach())

    def make():
        head = MoCoProjectionHead(256, 512, 128)
        parts = {"query": head, "key": copy.deepcopy(head).requires_grad_(False)}
        return Lit(nn.ModuleDict({**parts, "loss": NTXentLoss(memory_bank_size=(4096, 128))}), step)

    return make, (torch.randn(256, 256), torch.randn(256, 256))


def from_geometric(name):
    import torch_geometric as pyg

    def step(module, batch):
        pooled = pyg.nn.global_mean_pool(module.net(batch.x, batch.edge_index), batch.batch)
        return F.cross_entropy(pooled, batch.y)

    graphs = [
        pyg.data.Data(x=torch.randn(100, 32), edge_index=torch.randint(100, (2, 600)), y=torch.tensor([index % 4]))
        for index in range(16)
    ]
    return lambda: Lit(getattr(pyg.nn, name)(32, 128, 3, 4), step), pyg.data.Batch.from_data_list(graphs)


for name in ("GCN", "GAT", "GraphSAGE"):
    model(f"torch-geometric {name}")(functools.partial(from_geometric, name))


def from_forecasting(name, **options):
    import pandas as pd
    import pytorch_forecasting as forecasting

    frame = pd.DataFrame({"value": torch.randn(1600).numpy(), "group": [0, 1] * 800, "time": torch.arange(1600) // 2})
    dataset = forecasting.TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="value",
        group_ids=["group"],
        max_encoder_length=48,
        max_prediction_length=12,
        time_varying_unknown_reals=["value"],
    )
    batch = next(iter(dataset.to_dataloader(batch_size=128)))
    return lambda: getattr(forecasting, name).from_dataset(dataset, **options), batch


for name, options in (
    ("TemporalFusionTransformer", {"hidden_size": 32}),
    ("DeepAR", {"hidden_size": 64}),
    ("NBeats", {}),
):
    model(f"pytorch-forecasting {name}", 0.05)(functools.partial(from_forecasting, name, **options))


def from_detection(name, **options):
    import torchvision

    def make():
        net = getattr(torchvision.models.detection, name)(weights=None, weights_backbone=None, num_classes=3, **options)
        return Lit(net, lambda module, batch: sum(module.net(*batch).values()))

    corners = torchvision.ops.box_convert(boxes(3), "cxcywh", "xyxy") * 128
    targets = [{"boxes": corners.clone(), "labels": torch.tensor([1, 2, 1])} for _ in range(2)]
    return make, ([torch.rand(3, 128, 128) for _ in range(2)], targets)


for name, options in (
    ("fasterrcnn_mobilenet_v3_large_fpn", {"min_size": 256, "max_size": 256}),
    ("ssdlite320_mobilenet_v3_large", {}),
):
    model(f"torchvision {name}", 0.03)(functools.partial(from_detection, name, **options))
