"""Ordinary runs of third-party Lightning libraries, on made-up data. This file shares no code with the package.

Each function trains for `EPOCHS` with the library's own module, and with its own loader or trainer where it has one.
It takes the arguments for the Trainer, and imports its library itself.
"""

import random
from functools import partial
from typing import TypeVar

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader

EPOCHS = 2


def fit(options, module, training, validation=None, package=pl, **more):
    package.Trainer(max_epochs=EPOCHS, **options, **more).fit(module, training, validation)


def anomalib(name, options, **arguments):
    from anomalib import models
    from anomalib.data import ImageBatch, ImageItem

    def loader(count):
        items = [
            ImageItem(
                image=torch.rand(3, 256, 256),
                gt_label=torch.tensor(index % 2 == 1),
                gt_mask=torch.full((256, 256), index % 2 == 1),
                image_path=f"{index}.png",
            )
            for index in range(count)
        ]
        return DataLoader(items, 16, collate_fn=ImageBatch.collate)

    module = getattr(models, name)(visualizer=False, evaluator=False, **arguments)
    fit(options, module, loader(64), loader(32), num_sanity_val_steps=0)


def torchgeo(name, options, target, channels=4, **arguments):
    from torchgeo import trainers

    samples = [{"image": torch.rand(channels, 128, 128), **target()} for _ in range(96)]
    module = getattr(trainers, name)(in_channels=channels, **arguments)
    fit(options, module, DataLoader(samples, 16, shuffle=True), DataLoader(samples[:32], 16))


def darts(name, options, **arguments):
    from darts import TimeSeries, models

    series = TimeSeries.from_values(np.random.rand(3000, 4).astype(np.float32))
    model = getattr(models, name)(96, 24, batch_size=256, n_epochs=EPOCHS, pl_trainer_kwargs=options, **arguments)
    model.fit(series[:2400], val_series=series[2400:])


def series_table(count=64, length=400):
    import pandas as pd

    rows = count * length
    table = pd.DataFrame({"unique_id": np.arange(rows) // length, "ds": np.arange(rows) % length})
    return table.assign(y=np.random.rand(rows) + 1)


def neuralforecast(name, options):
    from neuralforecast import NeuralForecast, models

    model = getattr(models, name)(h=24, input_size=96, max_steps=12, val_check_steps=6, **options)
    # The library would otherwise train a copy of the model, with copies of its callbacks.
    forecast = NeuralForecast([model], freq=1)
    forecast.models = forecast.models_init = [model]
    forecast.fit(series_table(), val_size=24)


def pytorch_forecasting(options):
    from pytorch_forecasting import NHiTS, TimeSeriesDataSet

    data = TimeSeriesDataSet(
        series_table(8, 300),
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=96,
        max_prediction_length=24,
        time_varying_unknown_reals=["y"],
    )
    fit(options, NHiTS.from_dataset(data), data.to_dataloader(train=True, batch_size=256))


def monai(name, options, **arguments):
    from monai import data, losses, networks, transforms

    class Segmenter(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = getattr(networks.nets, name)(spatial_dims=3, in_channels=1, out_channels=2, **arguments)
            self.loss = losses.DiceLoss(to_onehot_y=True, softmax=True)

        def training_step(self, batch):
            return self.loss(self.network(batch["image"]), batch["label"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    keys = ["image", "label"]
    volumes = [{"image": torch.rand(1, 80, 80, 80), "label": torch.zeros(1, 80, 80, 80)} for _ in range(8)]
    crop = transforms.Compose([transforms.RandSpatialCropd(keys, 64), transforms.RandFlipd(keys)])
    fit(options, Segmenter(), data.DataLoader(data.Dataset(volumes, crop), batch_size=2, shuffle=True))


def molecule_sizes(count):
    """Numbers of heavy atoms, spread as in a library of drug-like molecules."""
    return [max(int(random.lognormvariate(3.1, 0.35)), 3) for _ in range(count)]


def chemprop(passing, options):
    from chemprop import data, models, nn

    def loader(count, shuffle):
        smiles = ["".join(random.choices("CCCN", k=size)) for size in molecule_sizes(count)]
        points = [data.MoleculeDatapoint.from_smi(each, np.random.rand(1)) for each in smiles]
        return data.build_dataloader(data.MoleculeDataset(points), shuffle=shuffle)

    module = models.MPNN(getattr(nn, passing)(), nn.MeanAggregation(), nn.RegressionFFN())
    fit(options, module, loader(1500, True), loader(200, False))


def schnetpack(name, options):
    # Release 2.1 imports a type variable that torch has since renamed.
    torch.utils.data.dataloader.T_co = TypeVar("T_co")
    import pytorch_lightning
    import schnetpack as spk
    from ase import Atoms
    from schnetpack.interfaces import AtomsConverter

    convert = AtomsConverter(spk.transform.MatScipyNeighborList(5.0))

    def sample(size):
        inputs = convert(Atoms([6] * size, np.random.rand(size, 3) * 2 * size ** (1 / 3)))
        del inputs["_idx_m"]
        return {**inputs, "energy": torch.rand(1)}

    representation = getattr(spk.representation, name)(128, 3, spk.nn.GaussianRBF(20, 5.0), spk.nn.CosineCutoff(5.0))
    model = spk.model.NeuralNetworkPotential(
        representation, [spk.atomistic.PairwiseDistances()], [spk.atomistic.Atomwise(128, output_key="energy")]
    )
    output = spk.task.ModelOutput("energy", torch.nn.MSELoss(), metrics={})
    task = spk.task.AtomisticTask(model, [output], optimizer_args={"lr": 1e-4})
    loader = spk.data.AtomsLoader([sample(size) for size in molecule_sizes(1000)], 64, shuffle=True)
    fit(options, task, loader, package=pytorch_lightning, limit_val_batches=0)


def scvi_tools(name, options):
    import scvi

    cells = scvi.data.synthetic_iid(batch_size=1000, n_genes=4000)
    arguments = {"labels_key": "labels", "unlabeled_category": "label_0"} if name == "SCANVI" else {}
    kind = getattr(scvi.model, name)
    kind.setup_anndata(cells, batch_key="batch", **arguments)
    kind(cells).train(max_epochs=EPOCHS, batch_size=256, **options)


def lightly(options):
    import torchvision
    from lightly import loss, models, transforms

    class SimCLR(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = torchvision.models.resnet18(num_classes=512)
            self.head = models.modules.SimCLRProjectionHead(512, 512, 128)
            self.criterion = loss.NTXentLoss()

        def training_step(self, batch):
            return self.criterion(*(self.head(self.backbone(view)) for view in batch[0]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.06)

    images = torchvision.datasets.FakeData(128, (3, 96, 96), transform=transforms.SimCLRTransform(64))
    fit(options, SimCLR(), DataLoader(images, 64, shuffle=True))


def torch_geometric(options):
    from torch_geometric import datasets, nn
    from torch_geometric.data.lightning import LightningDataset

    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.GIN(64, 256, 4, 10)

        def training_step(self, graphs):
            nodes = self.network(graphs.x, graphs.edge_index)
            logits = nn.global_add_pool(nodes, graphs.batch, graphs.num_graphs)
            return torch.nn.functional.cross_entropy(logits, graphs.y)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    graphs = datasets.FakeDataset(600, avg_num_nodes=100, task="graph")
    fit(options, Classifier(), LightningDataset(graphs, batch_size=64))


def label():
    return {"label": torch.randint(10, ())}


def mask():
    return {"mask": torch.randint(5, (128, 128))}


RUNS = {
    "anomalib/stfpm": partial(anomalib, "Stfpm"),
    "anomalib/fastflow": partial(anomalib, "Fastflow", pre_trained=False),
    "anomalib/ganomaly": partial(anomalib, "Ganomaly", n_features=8),
    "torchgeo/classification": partial(torchgeo, "ClassificationTask", target=label, model="resnet18", num_classes=10),
    "torchgeo/segmentation": partial(
        torchgeo, "SemanticSegmentationTask", target=mask, backbone="resnet18", num_classes=5
    ),
    "torchgeo/regression": partial(torchgeo, "RegressionTask", target=label, model="resnet18"),
    "darts/nbeats": partial(darts, "NBEATSModel"),
    "darts/tcn": partial(darts, "TCNModel", num_filters=64),
    "darts/transformer": partial(darts, "TransformerModel"),
    "neuralforecast/nhits": partial(neuralforecast, "NHITS"),
    "neuralforecast/patchtst": partial(neuralforecast, "PatchTST"),
    "neuralforecast/tide": partial(neuralforecast, "TiDE"),
    "pytorch-forecasting/nhits": pytorch_forecasting,
    "monai/unet": partial(monai, "UNet", channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2),
    "monai/segresnet": partial(monai, "SegResNet"),
    "chemprop/bonds": partial(chemprop, "BondMessagePassing"),
    "chemprop/atoms": partial(chemprop, "AtomMessagePassing"),
    "schnetpack/schnet": partial(schnetpack, "SchNet"),
    "schnetpack/painn": partial(schnetpack, "PaiNN"),
    "scvi-tools/scvi": partial(scvi_tools, "SCVI"),
    "scvi-tools/scanvi": partial(scvi_tools, "SCANVI"),
    "lightly/simclr": lightly,
    "torch-geometric/gin": torch_geometric,
}
