"""Loading what a config key names: a model on the Hugging Face Hub, or a folder saved by transformers."""

from pathlib import Path
from typing import Any

from engines.errors import UserError


def from_pretrained(kind: Any, name: str | Path, key: str, *, advice: str = "", **options: Any) -> Any:
    """`kind.from_pretrained(name)`, for a model, config, tokenizer or processor class, running no code of the model's.

    `key` is the setting that holds `name`. `advice` adds another way out to the message of a failure.
    """
    from safetensors import SafetensorError

    source = str(Path(name).expanduser() if str(name).startswith("~") else name)
    try:
        return kind.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UserError(
            f"{key}: cannot load '{name}' ({cause}). Give the name of a model on the Hugging Face Hub, or a folder "
            f"written by save_pretrained. {advice}".rstrip()
        ) from error
