"""The sizes of one call of a diffusers model, and tensors of those sizes on the default device."""

import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from rewriter.errors import RewriteError

# What is known of diffusers' classes. Its "about" explains each part.
TABLES = json.loads(files("rewriter.cli.sources").joinpath("diffusers.json").read_bytes())


@dataclass(frozen=True)
class Call:
    model: Any
    layout: str  # the latents' dimensions: Batch, Channels, Frames, Height, Width, or L for all tokens in a row
    batch: int
    frames: int  # of the latents, as are the rows and columns
    rows: int
    columns: int
    text_tokens: int
    is_padded: bool
    dtype: torch.dtype

    def option(self, name: str) -> Any:
        """The config's value for a key or the first of its synonyms, or None."""
        config = self.model.config
        return next((config[key] for key in TABLES["synonyms"].get(name, [name]) if config.get(key)), None)

    def setting(self, name: str) -> Any:
        """An option that the config must set."""
        if (value := self.option(name)) is None:
            synonyms = TABLES["synonyms"].get(name, [name])
            named = [key for key in synonyms if key in self.model.config] or synonyms[:1]
            raise RewriteError(f"its config does not set {' or '.join(f'`{key}`' for key in named)}")
        return value

    @property
    def tokens(self) -> int:
        return self.frames * self.rows * self.columns

    @property
    def patches(self) -> int:
        return self.tokens // self.setting("patch_size") ** 2

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype)

    def batched(self, *shape: int) -> Tensor:
        return self.random(self.batch, *shape)

    def latents(self, **other_sizes: int) -> Tensor:
        sizes = {"B": self.batch, "F": self.frames, "H": self.rows, "W": self.columns, "L": self.tokens, **other_sizes}
        return self.random(*(sizes.get(letter) or self.setting("channels") for letter in self.layout))

    def text_lengths(self) -> list[int]:
        """Each prompt's tokens without padding. The first prompt is the padded one."""
        first = self.text_tokens // 2 + 1 if self.is_padded else self.text_tokens
        return [first] + [self.text_tokens] * (self.batch - 1)

    def text_mask(self) -> Tensor:
        return torch.arange(self.text_tokens) < torch.tensor(self.text_lengths())[:, None]

    def positions(self, axes: int = 3) -> Tensor:
        """Each token's frame, row and column, and zero on further axes."""
        grid = torch.meshgrid(*map(torch.arange, (self.frames, self.rows, self.columns)), indexing="ij")
        return torch.nn.functional.pad(torch.stack(grid, -1).flatten(0, 2), (0, axes - 3))
