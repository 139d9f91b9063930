"""The occupied sites of a batch of voxel grids, and the kernel maps between them."""

from collections.abc import Iterator
from itertools import islice, product

import torch
from torch import Tensor

from models.lidar.kernel_map import KernelMap
from models.lidar.transfer_matrix import Transfer

Triple = tuple[int, int, int]

_AXIS_BITS = 17
# Keys are linear in the coordinates, so a neighbour's key is a sum. A step past either end of an axis lands in this
# empty margin, never on another site.
_MARGIN = 64
MAX_COORDINATE = 2**_AXIS_BITS - _MARGIN - 1
MAX_BATCH = 2 ** (63 - 3 * _AXIS_BITS) - 1
_SHIFTS = (3 * _AXIS_BITS, 2 * _AXIS_BITS, _AXIS_BITS, 0)


def pack(coords: Tensor) -> Tensor:
    """(N, 4) integer (batch, x, y, z) as (N,) int64 keys that sort in the same order."""
    batch, x, y, z = coords.long().unbind(1)
    return (batch << _SHIFTS[0]) + (x << _SHIFTS[1]) + (y << _SHIFTS[2]) + z


def _unpack(keys: Tensor) -> Tensor:
    return torch.stack([(keys >> shift) & (2**_AXIS_BITS - 1) for shift in _SHIFTS], dim=1)


class SparseGrid:
    """Sites (N, 4) as (batch, x, y, z), sorted and distinct; row i of a feature matrix belongs to site i.

    Maps are built on first use and kept, so a level's layers share them. `shape` bounds the grid as a dense tensor's
    size would, which matters only to strided convolutions whose windows overlap. So does `trimmed`: as in
    torchsparse, no coarse site then lies below its scan's lowest fine one, along any axis.
    """

    def __init__(self, coords: Tensor, shape: Triple | None = None, trimmed: bool = False) -> None:
        self.coords = coords.long()
        self.shape, self.trimmed = shape, trimmed
        self.keys = pack(self.coords)
        if len(coords) and not (coords.min() >= 0 and coords.max() <= MAX_COORDINATE and coords[-1, 0] < MAX_BATCH):
            raise ValueError(f"Site coordinates must lie in 0..{MAX_COORDINATE}, and batch indices below {MAX_BATCH}.")
        if not (self.keys[1:] > self.keys[:-1]).all():
            raise ValueError("Sites must be sorted and distinct: use SparseGrid.from_points.")
        self._submanifold: dict[Triple, KernelMap] = {}
        self._strided: dict[tuple[Triple, Triple], tuple[SparseGrid, KernelMap]] = {}
        self.transfers: dict[str, Transfer] = {}  # to and from the finest level of its pyramid

    @classmethod
    def from_points(cls, coords: Tensor, shape: Triple | None = None) -> tuple["SparseGrid", Tensor]:
        """The grid of (N, 4) coordinates in any order and with repeats, and each point's site (N,)."""
        keys, sites = pack(coords).unique(return_inverse=True)
        return cls(coords.new_empty(len(keys), 4).index_copy_(0, sites, coords), shape), sites

    def __len__(self) -> int:
        return len(self.keys)

    def window_pairs(self, corners: Tensor, kernel: Triple) -> Iterator[tuple[Tensor, Tensor]]:
        """Look into windows whose lowest cells have the keys `corners`. Per cell, in row-major order: (sites, windows).

        Cells along z are neighbours in key order too, so one binary search serves a whole column.
        """
        keys = torch.cat([self.keys, self.keys.new_full((1,), torch.iinfo(torch.int64).max)])
        for x, y in product(range(kernel[0]), range(kernel[1])):
            wanted = corners + ((x << _SHIFTS[1]) + (y << _SHIFTS[2]))
            found = torch.searchsorted(self.keys, wanted)
            for _ in range(kernel[2]):
                hit = keys.index_select(0, found) == wanted
                windows = hit.nonzero().squeeze(1)
                yield found.index_select(0, windows), windows
                found += hit
                wanted += 1

    def submanifold_map(self, kernel: Triple) -> KernelMap:
        """Outputs on these same sites, with the window placed as by `padding="same"`."""
        if kernel not in self._submanifold:
            x, y, z = ((size - 1) // 2 for size in kernel)
            centre = (x * kernel[1] + y) * kernel[2] + z
            symmetric = all(size % 2 for size in kernel)
            search = self.window_pairs(self.keys - ((x << _SHIFTS[1]) + (y << _SHIFTS[2]) + z), kernel)
            pairs = [*islice(search, centre), (self.keys[:0], self.keys[:0])]
            pairs += [pair[::-1] for pair in reversed(pairs[:centre])] if symmetric else islice(search, 1, None)
            self._submanifold[kernel] = KernelMap(pairs, len(self), len(self), centre, symmetric)
        return self._submanifold[kernel]

    def strided(self, kernel: Triple, stride: Triple) -> tuple["SparseGrid", KernelMap]:
        """The coarser grid of every window that holds a site, with padding (kernel - 1) // 2, and the map to it."""
        if (kernel, stride) not in self._strided:
            self._strided[kernel, stride] = self._build_strided(kernel, stride)
        return self._strided[kernel, stride]

    def finish(self, device_type: str) -> "SparseGrid":
        """Finish every map built so far, here and on the coarser grids, for training on that device."""
        for kernel_map in self._submanifold.values():
            kernel_map.finish(device_type)
        for coarse, kernel_map in self._strided.values():
            kernel_map.finish(device_type)
            coarse.finish(device_type)
        for transfer in self.transfers.values():
            transfer.finish()
        return self

    def _lowest(self, axis: int) -> Tensor | int:
        """For each site, the least coordinate at which a coarse site of its scan may lie."""
        if not self.trimmed:
            return 0
        scans, along = self.coords[:, 0], self.coords[:, axis + 1]
        return along.new_full((MAX_BATCH,), MAX_COORDINATE).scatter_reduce_(0, scans, along, "amin")[scans]

    def _build_strided(self, kernel: Triple, stride: Triple) -> tuple["SparseGrid", KernelMap]:
        fits, key_parts, sizes = [], [], []
        for axis, (size, step) in enumerate(zip(kernel, stride, strict=True)):
            padding = (size - 1) // 2
            length = self.shape[axis] if self.shape else MAX_COORDINATE + 1
            sizes.append((length + 2 * padding - size) // step + 1)
            # (size, N): where the window starts if the site is its first, second ... cell along this axis.
            cells = torch.arange(size, dtype=torch.int32, device=self.keys.device)
            start = self.coords[:, axis + 1].int() + padding - cells[:, None]
            window = start.div(step, rounding_mode="trunc")
            fits.append((window * step == start) & (start >= self._lowest(axis)) & (window < sizes[-1]))
            key_parts.append(window.long() << _SHIFTS[axis + 1])

        sources, keys = [], []
        batch = self.coords[:, 0] << _SHIFTS[0]
        for x, y, z in product(*map(range, kernel)):
            sites = (fits[0][x] & fits[1][y] & fits[2][z]).nonzero().squeeze(1)
            parts = (batch, key_parts[0][x], key_parts[1][y], key_parts[2][z])
            sources.append(sites)
            keys.append(torch.stack([part.index_select(0, sites) for part in parts]).sum(0))
        coarse_keys, targets = torch.cat(keys).unique(return_inverse=True)
        coarse = SparseGrid(_unpack(coarse_keys), (sizes[0], sizes[1], sizes[2]) if self.shape else None, self.trimmed)
        pairs = list(zip(sources, targets.split([len(sites) for sites in sources]), strict=True))
        return coarse, KernelMap(pairs, len(self), len(coarse))
