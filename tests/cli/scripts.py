"""Training scripts as people write them, with a model in a sibling file."""

import textwrap
from pathlib import Path

MODEL = """
import torch
from torch.utils.data import DataLoader, TensorDataset
import {package} as pl


class Model(pl.LightningModule):
    def __init__(self, width: int = 64):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

    def training_step(self, batch, index):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch[0]).mean())

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(batch_size=8):
    return DataLoader(TensorDataset(torch.ones(1024, 16)), batch_size=batch_size)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return loader(self.batch_size)
"""


def write_script(body, package="lightning.pytorch"):
    """Writes project/train.py under the current directory, so that the sibling is not importable by accident."""
    folder = Path("project")
    folder.mkdir(exist_ok=True)
    (folder / "sibling_model.py").write_text(MODEL.format(package=package))
    (folder / "train.py").write_text("from sibling_model import *\n" + textwrap.dedent(body))
    return str(folder / "train.py")


def files_written():
    paths = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
    return {path.as_posix() for path in paths} - {"project", "project/train.py", "project/sibling_model.py"}
