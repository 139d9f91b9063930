"""The network's sizes: the `task.model` section. The defaults are the paper's."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge

PATCH = 14  # pixels: a level-0 token
CELL = 2 * PATCH  # a level-1 token, and a cell of the scale map
GROUP = 2 * CELL  # a level-2 token
Count = Annotated[int, Ge(1)]


@dataclass
class Architecture:
    input_size: Count = 1288  # the image's long side
    encoder_width: Count = 768
    encoder_depth: Count = 12
    encoder_heads: Count = 12
    scale_adaptive: bool = True  # off: every patch runs every block
    early_blocks: Count = 3  # run separately on cells and on patches, before the levels join
    person_threshold: float = 0.3  # a cell above this confidence holds a person ...
    small_threshold: float = 0.5  # ... and is split when the person's box diagonal, over input_size, is below this
    decoder_width: Count = 768
    decoder_depth: Count = 6
    decoder_heads: Count = 4
    feedforward_width: Count = 2048
    queries: Count = 50  # the most people that one image can yield
    # The paper's ablations.
    pool_background: bool = True  # off: two token levels
    separate_cell_blocks: bool = True  # off: cells share the patches' early blocks
    level_vectors: bool = True  # off: the decoder is not told a token's level

    def __post_init__(self) -> None:
        if self.input_size % self.pad_multiple:
            nearest = max(1, round(self.input_size / self.pad_multiple)) * self.pad_multiple
            raise ValueError(
                f"task.model.input_size is {self.input_size}; "
                f"set it to a multiple of {self.pad_multiple}, such as {nearest}."
            )
        for part in ("encoder", "decoder"):
            width, heads = getattr(self, f"{part}_width"), getattr(self, f"{part}_heads")
            if width % heads or width % 4:
                raise ValueError(
                    f"task.model.{part}_width is {width}; set it to a multiple of 4 and of {part}_heads ({heads})."
                )
        if self.scale_adaptive and self.early_blocks >= self.encoder_depth:
            raise ValueError(
                f"task.model.early_blocks is {self.early_blocks}; set it below encoder_depth ({self.encoder_depth})."
            )

    @property
    def pad_multiple(self) -> int:
        return GROUP if self.scale_adaptive else PATCH
