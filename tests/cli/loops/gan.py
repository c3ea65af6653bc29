"""Two models and two optimizers, a gradient penalty, and no DataLoader."""

import torch
from torch import nn

Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor
generator = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 1024)).cuda()
critic = nn.Sequential(nn.Linear(1024, 2048), nn.LeakyReLU(), nn.Linear(2048, 1)).cuda()
for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.RMSprop(critic.parameters())

for step in range(12):
    real = torch.zeros(2048, 1024).type(Tensor).requires_grad_()
    fake = generator(Tensor(2048, 64).normal_())
    (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
    for_critic.zero_grad()
    (critic(fake.detach()).mean() + slope.square().mean()).backward()
    for_critic.step()
    if step % 3 == 2:
        for_generator.zero_grad()
        critic(fake).mean().backward()
        for_generator.step()
