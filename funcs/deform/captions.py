"""Turning a dataset's text into vectors, with a transformers encoder where it comes as captions."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from torch.nn import functional as F

from data.deform.texts import Vectors, by_case, read_captions, read_vectors
from engines import UserError
from engines.files import digest
from engines.hub import from_pretrained
from funcs.deform.settings import TextSettings

BATCH_SIZE = 32
MAX_TOKENS = 512


def text_file(settings: TextSettings, root: Path) -> Path | None:
    if not settings.file:
        return None
    named = Path(settings.file).expanduser()
    path = root / named if (root / named).exists() else named
    if not path.is_file():
        raise UserError(f"task.text.file: {named} is neither in {root} nor in the current folder. Check the path.")
    return path


def case_vectors(settings: TextSettings, root: Path, case_names: Sequence[str], cache: Path) -> Vectors:
    """The vector of each case that has text. Captions are embedded once and kept under `cache`."""
    if not (path := text_file(settings, root)):
        return {}
    if path.suffix.lower() == ".npz":
        return by_case(read_vectors(path), case_names, path)
    assert settings.encoder, "the settings require one for captions"
    captions = by_case(read_captions(path), case_names, path)
    distinct = sorted(set(captions.values()))
    vectors = dict(zip(distinct, _cached_embeddings(distinct, settings.encoder, cache), strict=True))
    return {name: vectors[caption] for name, caption in captions.items()}


def prompt_vector(prompt: str, encoder: str | None) -> NDArray[np.float32]:
    if prompt.lower().endswith(".npz"):
        vectors = read_vectors(Path(prompt).expanduser())
        if len(vectors) != 1:
            raise UserError(f"task.text.prompt: {prompt} holds {len(vectors)} vectors. Save just one.")
        return next(iter(vectors.values()))
    if not encoder:
        raise UserError("task.text.prompt is a caption, but task.text.encoder is unset. Give an .npz with one vector.")
    return embed_captions([prompt], encoder)[0]


@torch.no_grad()
def embed_captions(captions: Sequence[str], encoder: str) -> NDArray[np.float32]:
    """(N, width): the unit-length mean of each caption's token states, as Sentence-BERT pools them."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = from_pretrained(AutoTokenizer, encoder, "task.text.encoder")
    model = from_pretrained(AutoModel, encoder, "task.text.encoder", dtype=torch.float32).eval()
    model = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limit = min(tokenizer.model_max_length, MAX_TOKENS)
    sums = []
    for start in range(0, len(captions), BATCH_SIZE):
        chunk = list(captions[start : start + BATCH_SIZE])
        tokens = tokenizer(chunk, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        with torch.autocast("cpu", enabled=False):
            sums.append((model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))
    return F.normalize(torch.cat(sums)).numpy()


def _cached_embeddings(captions: Sequence[str], encoder: str, cache: Path) -> NDArray[np.float32]:
    path = cache / f"captions_{digest(json.dumps([encoder, *captions]))[:16]}.safetensors"
    with contextlib.suppress(OSError, SafetensorError):  # absent, or cut short by a kill
        return load_file(path)["vectors"]
    vectors = embed_captions(captions, encoder)
    with contextlib.suppress(OSError, SafetensorError):  # evaluation may read a run that it cannot write to
        cache.mkdir(parents=True, exist_ok=True)
        save_file({"vectors": vectors}, path)
    return vectors
