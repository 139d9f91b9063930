"""The cost of each further image in `--mode infer`, beside a batched loop and the peers, in CPU time on one thread.

python -m benchmarks.infer_speed [digits] [resnet] [--rounds N]

Every contender decodes the same PNGs, runs the same model on batches of the same size, and writes JSON lines. Each
runs on one batch and on many; the difference, per image, leaves start-up out. They take turns, and a ratio is the
median over the rounds of that round's ratio. Lightning is included where it is installed.
"""

import argparse
import json
import logging
import os
import statistics
import tempfile
import time
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import engines
from engines import Engine, Stream, Task


def read(path):
    return torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1).float() / 255


def values(logits):
    confidences, labels = logits.softmax(dim=1).max(dim=1)
    return [{"label": label, "confidence": p} for label, p in zip(labels.tolist(), confidences.tolist(), strict=True)]


class ResNet(nn.Module):
    def __init__(self):
        from transformers import ResNetConfig, ResNetModel

        super().__init__()
        sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128, 256], "depths": [2] * 4}
        self.body = ResNetModel(ResNetConfig(layer_type="basic", **sizes))

    def forward(self, images):
        return self.body(images).pooler_output.flatten(1)


class Classify(Task):
    input_suffixes = (".png",)

    def build_model(self):
        return ResNet()

    def streams(self):
        return {"train": Stream(torch.rand(64, 3, 32, 32))}

    def loss(self, model, batch, step):
        return model(batch).mean()

    def read_input(self, item):
        return read(item.path)

    def infer_batch(self, model, loaded, outputs):
        return values(model(torch.stack(loaded)))


class Images:
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return read(self.paths[index])

    def write(self, output, batches_of_logits):
        lines = (line for logits in batches_of_logits for line in values(logits))
        with (output / "predictions.jsonl").open("w") as file:
            for path, line in zip(self.paths, lines, strict=True):
                file.write(json.dumps({"input": path.name, **line}) + "\n")


@torch.no_grad()
def plain(model, size, folder, output):
    images = Images(folder)
    batches = (images.paths[start : start + size] for start in range(0, len(images), size))
    images.write(output, (model(torch.stack([read(path) for path in paths])) for paths in batches))


@torch.no_grad()
def accelerate(model, size, folder, output):
    from accelerate import Accelerator

    images, accelerator = Images(folder), Accelerator(cpu=True)
    model, loader = accelerator.prepare(model, DataLoader(images, size))
    images.write(output, (accelerator.gather_for_metrics(model(batch)) for batch in loader))


def trainer(model, size, folder, output):
    from transformers import Trainer, TrainingArguments

    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, images):
            return {"logits": self.model(images)}

    images = Images(folder)
    options = TrainingArguments(output, per_device_eval_batch_size=size, use_cpu=True, disable_tqdm=True, report_to=[])
    runner = Trainer(Named(), options, lambda samples: {"images": torch.stack(samples)})
    images.write(output, [torch.from_numpy(runner.predict(images).predictions)])


def lightning(model, size, folder, output):
    import lightning as L

    class Module(L.LightningModule):
        def forward(self, images):
            return model(images)

    images, runner = Images(folder), L.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    images.write(output, runner.predict(Module(), DataLoader(images, size)))


def stepkeel(run_dir, task, folder, output):
    Engine(mode="infer", task=task, run_dir=run_dir, output_dir=output).infer(folder)


def digits(run_dir):
    Engine("image/digits", overrides=["train.max_steps=1", "eval.sets=[]"], run_dir=run_dir).train()
    return None, (28, 28), 2500


def resnet(run_dir):
    overrides = ["train.max_steps=1", "train.batch_size=64", "log.trackers=[]"]
    Engine(task=Classify(), overrides=overrides, run_dir=run_dir).train()
    return Classify(), (32, 32, 3), 1280


def measure(case, rounds, root):
    task, shape, more = case(root / "run")
    predictor, rng = engines.load(root / "run", task=task), np.random.default_rng(0)
    size = predictor.batch_size
    for name, count in (("few", size), ("many", size + more)):
        (root / name).mkdir()
        for number in range(count):
            Image.fromarray(rng.integers(0, 255, shape, np.uint8)).save(root / name / f"{number:05}.png")
    peers = {"batched loop": plain, "Accelerate": accelerate, "Trainer": trainer}
    peers |= {"Lightning": lightning} if find_spec("lightning") else {}
    contenders = {name: partial(peer, predictor.model, size) for name, peer in peers.items()}
    contenders["Stepkeel"] = partial(stepkeel, root / "run", task)

    def seconds(contender, name):
        output = Path(tempfile.mkdtemp(dir=root))
        started = time.process_time()
        contender(root / name, output)
        spent = time.process_time() - started
        lines = map(json.loads, (output / "predictions.jsonl").read_text().splitlines())
        confidences.setdefault(name, found := [line["confidence"] for line in lines])
        np.testing.assert_allclose(found, confidences[name], atol=1e-5)
        return spent

    confidences, costs = {}, {name: [] for name in contenders}
    for contender in contenders.values():
        seconds(contender, "few")  # imports
    for _ in range(rounds):
        for name, contender in contenders.items():
            costs[name].append((seconds(contender, "many") - seconds(contender, "few")) / more)
    print(f"{case.__name__}: {sum(p.numel() for p in predictor.model.parameters()):,} parameters, batches of {size}")
    for name, found in costs.items():
        low, middle, high = statistics.quantiles(np.divide(found, costs["batched loop"]), method="inclusive")
        cost = f"{statistics.median(found) * 1e6:>6.0f} µs/image"
        print(f"  {name:<13}{cost}  {middle:.2f}x (quartiles {low:.2f}, {high:.2f})", flush=True)


def main():
    cases = {case.__name__: case for case in (digits, resnet)}
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            measure(cases[name], options.rounds, Path(folder))


if __name__ == "__main__":
    main()
