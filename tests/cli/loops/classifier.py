"""A plain loop as tutorials write it, with variants that arguments switch on."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ON = set(sys.argv[1:])
device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = torch.zeros(200, 3, 32, 32), torch.zeros(200, dtype=torch.long)
if "data_on_gpu" in ON:
    images, labels = images.cuda(), labels.cuda()
train = DataLoader(TensorDataset(images, labels), 16, shuffle=True, pin_memory="data_on_gpu" not in ON)
validation = DataLoader(TensorDataset(images[:192], labels[:192]), 192 if "large_validation" in ON else 8)
print(next(iter(train))[0].shape)

layers = [nn.Flatten(2), nn.Linear(1024, 512), nn.Flatten(), nn.Unflatten(1, (96, 16)), nn.Linear(16, 2048), nn.GELU()]
model = nn.Sequential(*layers, nn.Linear(2048, 128), nn.Flatten(), nn.Linear(96 * 128, 10)).to(device)
if "data_parallel" in ON:
    model = nn.DataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
scaler = torch.amp.GradScaler(enabled="amp" in ON)
accumulate = 4 if "accumulate" in ON else 1


@torch.no_grad()
def validate():
    model.eval()
    outputs = []
    for x, _ in validation:
        outputs.append(model[:6](x.to(device)) if "collect" in ON else model(x.to(device)))
    model.train()
    return torch.cat(outputs).sum().item()


if "baseline" in ON:
    validate()
with open("log.txt", "a") as log:
    step = 0
    for _ in range(2):
        kept = []
        for x, y in train:
            with torch.autocast(device, torch.float16, enabled="amp" in ON):
                output = model(x.to(device, non_blocking=True))
                loss = nn.functional.cross_entropy(output, y.to(device))
            scaler.scale(loss).backward()
            if "keep" in ON:
                kept.append(output.detach().repeat(1, 4096))
            if (step := step + 1) % accumulate == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            print(loss.item(), file=log, flush=True)
            if "by_steps" in ON and step == 20:
                validate()
        if "by_steps" not in ON:
            validate()
        scheduler.step()
        torch.save(model.state_dict(), "final.pt")
