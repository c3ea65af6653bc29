"""Other people's models on their own batches, cut by max_batch_size and held against the run that is not."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_memsize import MemSizeCallback
from tests.plan.trainer.runs import memsize_warnings, trainer_with, weights

pytestmark = pytest.mark.zoo


class Wrapped(pl.LightningModule):
    def __init__(self, net, step):
        super().__init__()
        self.net, self.step, self.losses = net, step, []

    def training_step(self, batch):
        self.losses.append(None)
        self.log("loss", loss := self.step(self.net, batch), on_step=False, on_epoch=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def graphs(loss):
    import torch_geometric as pyg

    def graph(nodes):
        edges, labels = torch.randint(nodes, (2, 3 * nodes)), torch.randint(4, (nodes,))
        return pyg.data.Data(x=torch.randn(nodes, 8), edge_index=edges, y=labels[:1], labels=labels)

    def step(net, batch):
        logits = net(batch.x, batch.edge_index)
        if loss == "nodes":
            return F.cross_entropy(logits, batch.labels)
        return F.cross_entropy(pyg.nn.global_mean_pool(logits, batch.batch), batch.y)

    return pyg.nn.GCN(8, 16, 2, 4), step, pyg.loader.DataLoader([graph(5 + at * 7 % 30) for at in range(20)], 8)


def language_model():
    import transformers

    def collate(texts):
        ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        fields = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
        return transformers.BatchEncoding(fields)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
    texts = [torch.randint(1, 50, (3 + at * 7 % 20,)) for at in range(20)]
    return net, lambda net, batch: net(**batch).loss, DataLoader(texts, 8, collate_fn=collate)


def retinanet():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = torch.nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    net = RetinaNet(backbone, 3, min_size=64, max_size=64, anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)))

    def sample(count):
        corners = torch.rand(count, 2) * 30
        return torch.rand(3, 64, 64), {
            "boxes": torch.cat([corners, corners + 20], 1),
            "labels": torch.ones(count).long(),
        }

    loader = DataLoader(
        [sample(1 + at % 5) for at in range(20)], 8, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
    )
    return net, lambda net, batch: sum(net(*batch).values()), loader


def fit(make, *callbacks):
    torch.manual_seed(0)
    net, step, loader = make()
    with memsize_warnings() as warned:
        (trainer := trainer_with(*callbacks)).fit(module := Wrapped(net, step), loader)
    return module, trainer.callback_metrics["loss"], warned


def cutting():
    return MemSizeCallback(action="scale", max_batch_size=3, verbose=False)


@pytest.mark.parametrize("make", [lambda: graphs("graphs"), language_model, retinanet])
def test_the_weights_and_the_logged_loss_stay_the_same(make):
    (plain, plain_loss, _), (module, loss, warned) = fit(make), fit(make, cutting())
    assert len(module.losses) == 8 and not warned, warned
    torch.testing.assert_close([weights(module), loss], [weights(plain), plain_loss], rtol=1e-6, atol=1e-6)


def test_a_mean_over_nodes_is_named():
    module, _, warned = fit(lambda: graphs("nodes"), cutting())
    assert len(module.losses) == 8 and "may differ" in warned[0] and "does not shrink in step" in warned[0]
