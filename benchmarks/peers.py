"""The same training job written for each library, the way its own documentation shows.

Needs `pip install lightning`. A model takes `inputs` and `labels` and returns {"loss": ...}; samples are such dicts,
or pairs.
"""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import DataLoader, default_collate


def named(batch):
    return batch if isinstance(batch, dict) else {"inputs": batch[0], "labels": batch[1]}


@dataclass
class Job:
    model: torch.nn.Module
    dataset: object
    batch_size: int
    steps: int
    folder: Path
    save_every: int | None = None
    ranks: int = 1
    lr: float = 0.01
    saves_on_sigterm: bool = False  # switch on the option of a library that has one

    def loss(self, batch, model=None):
        return (model or self.model)(**named(batch))["loss"]

    def optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=self.lr)

    def loader(self):
        return DataLoader(self.dataset, self.batch_size // self.ranks, shuffle=True)


def bare(job):
    optimizer, loader = job.optimizer(), job.loader()
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), job.steps):
        optimizer.zero_grad()
        job.loss(batch).backward()
        optimizer.step()


def plain_accelerate(job):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    model, optimizer, loader = accelerator.prepare(job.model, job.optimizer(), job.loader())
    step = max((int(path.name.removeprefix("step_")) for path in job.folder.glob("step_*")), default=0)
    if step:
        accelerator.load_state(job.folder / f"step_{step}")
    while step < job.steps:
        epoch, done = divmod(step, len(loader))
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done) if done else loader:
            optimizer.zero_grad()
            accelerator.backward(job.loss(batch, model))
            optimizer.step()
            step += 1
            if job.save_every and step % job.save_every == 0:
                accelerator.save_state(job.folder / f"step_{step}")
            if step == job.steps:
                break


def hf_trainer(job):
    from transformers import PrinterCallback, Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    arguments = TrainingArguments(
        str(job.folder),
        max_steps=job.steps,
        per_device_train_batch_size=job.batch_size // job.ranks,
        learning_rate=job.lr,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="steps" if job.save_every else "no",
        save_steps=job.save_every or 0,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        enable_jit_checkpoint=job.saves_on_sigterm,
    )
    trainer = Trainer(job.model, arguments, lambda rows: named(default_collate(rows)), train_dataset=job.dataset)
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(str(job.folder)))


def lightning(job):
    import lightning as L

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.loss(batch, self.model)

        def configure_optimizers(self):
            return job.optimizer()

    saving = L.pytorch.callbacks.ModelCheckpoint(
        job.folder,
        "{step:04}",
        every_n_train_steps=job.save_every,
        save_top_k=-1,
        save_on_exception=job.saves_on_sigterm,
    )
    trainer = L.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        max_steps=job.steps,
        logger=False,
        callbacks=[saving] if job.save_every else [],
        enable_checkpointing=bool(job.save_every),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), job.loader(), ckpt_path=max(job.folder.glob("*.ckpt"), default=None))


def stepkeel(job):
    from engines import Engine, Stream, Task

    class Wrapped(Task):
        def build_model(self):
            return job.model

        def streams(self):
            return {"train": Stream(job.dataset)}

        def loss(self, model, batch, step):
            return job.loss(batch, model)

    config = {
        "train": {"max_steps": job.steps, "batch_size": job.batch_size},
        "optimizer": {"name": "sgd", "lr": job.lr, "momentum": 0, "weight_decay": 0},
        "schedule": {"name": "constant"},
        "checkpoint": {"every_steps": job.save_every},
    }
    Engine(config, task=Wrapped(), run_dir=job.folder).train()


LIBRARIES = {"Stepkeel": stepkeel, "Accelerate": plain_accelerate, "HF Trainer": hf_trainer, "Lightning": lightning}
