"""The settings of `accelerate launch`, which reach us in the environment, as config keys."""

import os
from typing import Any

from engines.errors import UserError


def launcher_settings() -> dict[str, Any]:
    """They count as set on the command line. The launcher always passes its defaults, so those set nothing."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16", "fp16"):
        raise UserError(f"--mixed_precision {precision} is not supported. Choose no, bf16 or fp16.")
    settings = {
        "precision": precision != "no" and precision,
        "train.sharded": os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true",
    }
    return {key: value for key, value in settings.items() if value}
