"""Making a real run on a CPU fail as a full GPU would, at chosen ops."""

import contextlib
import random

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from lightning_memsize import is_rehearsing

CLASSES = 3


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Faults(TorchDispatchMode):
    """Counts the ops of each batch that allocate, and fails at some. `failing` has their numbers for each batch."""

    def __init__(self, failing=()):
        super().__init__()
        self.failing, self.counts, self.raised, self.depth = list(failing), [], 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or op._schema.is_mutable or op.namespace != "aten" or op.__name__ in FREE):
            self.counts[-1] += 1
            if len(self.counts) <= len(self.failing) and self.counts[-1] in self.failing[len(self.counts) - 1]:
                self.raised += 1
                raise out_of_memory()
        return op(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def armed(self):
        self.depth += 1
        try:
            with contextlib.nullcontext() if is_rehearsing() or self.depth > 1 else self:
                yield
        finally:
            self.depth -= 1


def random_faults(counts, seed):
    """Up to three for each batch, of which the later ones may fall in the attempts that follow."""
    picker = random.Random(seed)
    return [
        {picker.randint(1, count * times) for times in range(1, picker.choice([0, 1, 1, 2, 3]) + 1)} for count in counts
    ]


FREE = {"_local_scalar_dense.default", "equal.default"}
ACTIVE = [Faults()]


@contextlib.contextmanager
def failing_at(failing):
    ACTIVE[0] = Faults(failing)
    yield ACTIVE[0]
    ACTIVE[0] = Faults()


class Meter:
    def __init__(self):
        self.total = 0


class Classifier(pl.LightningModule):
    """It keeps every kind of state that a repeated step could count twice."""

    def __init__(self, layer=nn.Identity, checkpointing=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(6, 40), layer(), nn.Tanh())
        self.middle = nn.Sequential(nn.Linear(40, 40), nn.Tanh())
        self.last = nn.Linear(40, CLASSES)
        self.checkpointing = checkpointing
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=CLASSES, average="macro")
        self.scores = torchmetrics.CatMetric()
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.total, self.meter = torch.zeros(()).double(), Meter()
        self.rows, self.events, self.outputs = [], [], []

    def forward(self, inputs):
        hidden = self.first(inputs)
        if self.checkpointing is None:
            return self.last(self.middle(hidden))
        return self.last(checkpoint(self.middle, hidden, use_reentrant=self.checkpointing == "reentrant"))

    def step(self, batch, name):
        with ACTIVE[0].armed():
            inputs, targets = batch.pop("inputs"), batch["targets"]
            self.seen += len(inputs)
            self.meter.total += len(inputs)
            self.rows.extend(batch["rows"].tolist())
            self.scores.update(batch["rows"])
            self.total = self.total + inputs.double().sum()
            self.log(f"{name}/input", inputs.mean(), on_step=True, on_epoch=True)
            logits = self(inputs)
            loss = F.cross_entropy(logits, targets)
            correct = (logits.argmax(1) == targets).sum()
            self.log_dict({f"{name}/loss": loss, f"{name}/accuracy": correct.item() / len(inputs)}, on_step=True)
            self.log(f"{name}/correct", correct.float(), reduce_fx="sum", on_epoch=True, batch_size=len(inputs))
            if name == "train":
                self.log("train/f1", self.f1(logits, targets))
                self.log("train/f1_metric", self.f1, on_step=True, on_epoch=True)
            return {"loss": loss, "correct": correct, "count": len(inputs), "logits": logits.detach()}

    def training_step(self, batch):
        return self.step(batch, "train")

    def validation_step(self, batch):
        return self.step(batch, "validation")

    def test_step(self, batch):
        return self.step(batch, "test")

    def predict_step(self, batch):
        with ACTIVE[0].armed():
            return self(batch["inputs"]), [str(row) for row in batch["rows"].tolist()]

    def backward(self, loss):
        with ACTIVE[0].armed():
            loss.backward()

    def on_train_batch_start(self, *args):
        ACTIVE[0].counts.append(0)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_before_zero_grad(self, optimizer):
        self.events.append(("zero_grad", 0.0))

    def on_before_backward(self, loss):
        self.events.append(("before", loss.item()))

    def on_after_backward(self):
        gradients = (each.grad.numpy() for each in self.parameters() if each.grad is not None and not is_rehearsing())
        self.events.append(("after", sum(float((each**2).sum()) for each in gradients)))

    def on_train_batch_end(self, outputs, *args):
        self.outputs.append(outputs)

    on_validation_batch_end = on_test_batch_end = on_train_batch_end

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def record(self):
        """Everything that must not depend on where a run failed."""
        return {
            "state": self.state_dict(),
            "total": self.total,
            "meter": self.meter.total,
            "rows": self.rows,
            "scores": torch.cat([torch.zeros(0), *self.scores.value]),
            "events": {f"{at} {name}": value for at, (name, value) in enumerate(self.events)},
            "outputs": self.outputs,
        }


class Everywhere(Classifier):
    """The ops of Lightning and of the callback, between those of the step, can fail too."""

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        def armed():
            with ACTIVE[0].armed():
                return closure()

        optimizer.step(armed)


class Rows(TensorDataset):
    def __init__(self, samples):
        generator = torch.Generator().manual_seed(1)
        super().__init__(torch.randn(samples, 6, generator=generator), torch.arange(samples) % CLASSES)

    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return {"inputs": inputs, "targets": targets, "rows": index}


class Remembering(pl.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows, self.ours = [], []

    def log_metrics(self, metrics, step=None):
        is_ours = any(key.startswith("memsize/") for key in metrics)
        (self.ours if is_ours else self.rows).append({**metrics, "step": step})

    def last(self, key):
        return [row[key] for row in self.ours if key in row][-1]
