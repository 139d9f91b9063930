"""A GAN (Goodfellow et al., 2014) with an R1 penalty (Mescheder et al., 2018): two objectives, two optimizers."""

import torch
import torch.nn.functional as F
from torch import nn

from engines import EvalSet, Objective, Stream, Task
from examples.moons import moons


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def fakes(model, real):
    return model.generator(torch.randn(len(real), 8, device=real.device))


class Gan(Task):
    def build_model(self):
        return nn.ModuleDict({"generator": mlp(8, 2), "critic": mlp(2, 1)})

    def optimizers(self, model):
        rate = self.config.optimizer.lr
        return {name: torch.optim.Adam(part.parameters(), rate, betas=(0.5, 0.99)) for name, part in model.items()}

    def streams(self):
        return {"train": Stream(moons(1000, seed=0).tensors[0])}

    def eval_sets(self):
        return {"val": EvalSet(moons(201, seed=1).tensors[0])}

    def objectives(self):
        return [
            Objective("critic", self.judge, optimizer="critic"),
            Objective("generator", self.fool, optimizer="generator"),
        ]

    def judge(self, model, real, step):
        score = model.critic(real.requires_grad_())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        return {
            "real": F.softplus(-score).mean(),
            "fake": F.softplus(model.critic(fakes(model, real).detach())).mean(),
            "r1": 0.01 * slope.square().sum(1).mean(),
        }

    def fool(self, model, real, step):
        return F.softplus(-model.critic(fakes(model, real))).mean()


@Gan.eval_func("val")
def nearest_fake(model, real):
    return {"distance": torch.cdist(real, fakes(model, real.new_empty(500))).amin(1).sum()}
