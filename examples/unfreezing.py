"""Staged unfreezing: train the head alone, then thaw one more layer after each epoch."""

from torch import nn

from examples.moons import Moons


class Unfreezing(Moons):
    def build_model(self):
        width = self.settings.width
        model = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
        model[:-1].requires_grad_(False)
        return model

    def before_step(self, model, run):
        # A thawed layer joins the optimizer, at its rate in optimizer.lr_by_name.
        for layer in model[::-2][: run.epoch + 1]:
            layer.requires_grad_(True)
        run.log("trained_weights", sum(weight.numel() for weight in model.parameters() if weight.requires_grad))
