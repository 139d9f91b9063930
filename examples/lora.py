"""LoRA (Hu et al., 2021) on a causal language model, from a `datasets` table. Needs `pip install peft`."""

from dataclasses import dataclass
from pathlib import Path

import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from engines import EvalFunc, EvalSet, Stream, Summed, Task


@dataclass
class LoraSettings:
    model: str = "distilbert/distilgpt2"
    root: str = "LICENSE"  # a UTF-8 text file; each line is a sample
    rank: int = 8
    max_tokens: int = 64


class TokenLoss(EvalFunc):
    def score(self, model, batch, indices):
        return {"loss": self.task.loss(model, batch, None).total, "tokens": (batch["labels"][:, 1:] != -100).sum()}

    def summarise(self, totals, num_samples):
        return {"loss": totals["loss"] / totals["tokens"]}


class Lora(Task):
    Settings = LoraSettings
    eval_func_maps = {"val": TokenLoss}

    def build_model(self):
        base = AutoModelForCausalLM.from_pretrained(self.settings.model)
        return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=self.settings.rank))

    def rows(self, split):
        tokenizer = AutoTokenizer.from_pretrained(self.settings.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        lines = [line.strip() for line in Path(self.settings.root).read_text("utf-8").splitlines() if line.strip()]
        table = Dataset.from_dict(tokenizer(lines, truncation=True, max_length=self.settings.max_tokens))
        return table.train_test_split(0.1, seed=0)[split], DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def streams(self):
        return {"train": Stream(*self.rows("train"))}

    def eval_sets(self):
        return {"val": EvalSet(*self.rows("test"))}

    def counts(self, batch):
        # As Trainer counts for GPT-2, so that the curves compare: with each line's first token, which is not predicted.
        return {"tokens": (batch["labels"] != -100).sum()}

    def loss(self, model, batch, step):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1].float()
        total = F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
        return Summed(total, per="tokens")  # a mean over the global batch's tokens, however it is split
