"""Loading what a config key names: a model on the Hugging Face Hub, or a folder saved by transformers."""

import re
from pathlib import Path
from typing import Any

from engines.errors import UserError


def split_revision(name: str | Path) -> tuple[str, str | None]:
    """`owner/model@revision` -> its two parts. A folder's name is taken whole."""
    text = str(Path(name).expanduser() if str(name).startswith("~") else name)
    pinned = re.fullmatch(r"((?:\w[\w.-]*/)?[\w.-]+)@([\w./-]+)", text)
    return (pinned[1], pinned[2]) if pinned and not Path(text).exists() else (text, None)


def is_hub_name(text: str) -> bool:
    """Whether it reads as `owner/name`, with or without a revision, and is no path here."""
    name, _ = split_revision(text)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()


def download(name: str, *patterns: str) -> Path:
    """The folder with those files of a repository on the Hub."""
    from huggingface_hub import snapshot_download

    repository, revision = split_revision(name)
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the Hub client and its HTTP library share no narrower base class
        raise UserError(
            f"'{name}' is not a folder here, and fetching it from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the path or name."
        ) from error


def from_pretrained(kind: Any, name: str | Path, key: str, *, advice: str = "", **options: Any) -> Any:
    """`kind.from_pretrained(name)`, for a model, config, tokenizer or processor class, running no code of the model's.

    `key` is the setting that holds `name`. `advice` adds another way out to the message of a failure.
    """
    from safetensors import SafetensorError

    source, revision = split_revision(name)
    options |= {"revision": revision} if revision else {}
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"{key}: cannot load '{name}' ({cause}). Give the name of a model on the Hugging Face Hub, or a folder "
            f"written by save_pretrained. {advice}".rstrip()
        ) from error
