"""A mean teacher (Tarvainen and Valpola, 2017): one loss over a few labelled points and many unlabelled ones."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from engines import Logged, Objective, Stream
from examples.moons import Moons, moons


class StudentAndTeacher(nn.Module):
    def __init__(self, student):
        super().__init__()
        self.student, self.teacher = student, copy.deepcopy(student).requires_grad_(False)

    def forward(self, points):
        return self.teacher(points)


class MeanTeacher(Moons):
    def build_model(self):
        return StudentAndTeacher(super().build_model())

    def streams(self):
        return {"unlabelled": Stream(moons(1000, seed=0)), "labelled": Stream(moons(20, seed=3), batch_share=0.4)}

    def objectives(self):
        return [Objective("train", self.loss, stream=["labelled", "unlabelled"])]

    def loss(self, model, batch, step):
        (points, labels), (others, _) = batch["labelled"], batch["unlabelled"]
        logits = model.student(points)
        noisy = model.student(others + 0.1 * torch.randn_like(others))
        return {
            "labels": F.cross_entropy(logits, labels),
            "agreement": 10 * (step.number / step.total) ** 2 * F.mse_loss(noisy.softmax(1), model(others).softmax(1)),
            "accuracy": Logged((logits.argmax(1) == labels).float().mean()),
        }

    @torch.no_grad()
    def after_step(self, model, run):
        for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            teacher.lerp_(student, 0.1)
