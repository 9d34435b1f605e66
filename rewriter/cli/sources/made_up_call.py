"""The sizes of one call of a diffusers model, and tensors of those sizes on the default device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rewriter.cli.sources.errors import SourceError

# Where a config has several of these, the first is the width of what the caller gives.
_CHANNELS = ("in_channels", "in_visual_dim", "io_channels", "in_dim", "latent_channel", "latent_dim")
_TEXT_WIDTH = (
    *("caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "cap_feat_dim", "context_in_dim"),
    *("text_in_dim", "in_text_dim", "dit_text_dim", "text_hidden_dim", "llm_features_dim", "cond_token_dim"),
    *("encoder_hid_dim", "cross_attention_input_dim", "cross_attention_dim", "encoder_hidden_size", "hidden_size"),
)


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

    def option(self, *synonyms: str) -> Any:
        """The first that the config sets, or None."""
        config: Mapping[str, Any] = self.model.config
        return next((config[key] for key in synonyms if config.get(key)), None)

    def setting(self, *synonyms: str) -> Any:
        if (value := self.option(*synonyms)) is None:
            named = [key for key in synonyms if key in self.model.config] or synonyms[:1]
            raise SourceError(f"its config does not set {' or '.join(f'`{key}`' for key in named)}")
        return value

    @property
    def tokens(self) -> int:
        return self.frames * self.rows * self.columns

    @property
    def channels(self) -> int:
        return self.setting(*_CHANNELS)

    @property
    def text_width(self) -> int:
        return self.setting(*_TEXT_WIDTH)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype)

    def batched(self, *shape: int) -> Tensor:
        return self.random(self.batch, *shape)

    def latents(self, **other_sizes: int) -> Tensor:
        sizes = {"B": self.batch, "F": self.frames, "H": self.rows, "W": self.columns, "L": self.tokens, **other_sizes}
        return self.random(*(sizes.get(letter) or self.channels for letter in self.layout))

    def text(self, width: int | None = None) -> Tensor:
        return self.batched(self.text_tokens, width or self.text_width)

    def text_lengths(self) -> list[int]:
        """The first prompt is the padded one."""
        first = self.text_tokens // 2 + 1 if self.is_padded else self.text_tokens
        return [first] + [self.text_tokens] * (self.batch - 1)

    def text_mask(self) -> Tensor:
        return torch.arange(self.text_tokens) < torch.tensor(self.text_lengths())[:, None]

    def all_valid(self, length: int) -> Tensor:
        return torch.ones(self.batch, length, dtype=torch.bool)

    def times(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Between 0 and 1, which is valid on every model's scale."""
        return torch.rand(self.batch, *shape, dtype=dtype)

    def positions(self, axes: int = 3) -> Tensor:
        """Each token's frame, row and column, and zero on further axes."""
        grid = torch.meshgrid(*map(torch.arange, (self.frames, self.rows, self.columns)), indexing="ij")
        return torch.nn.functional.pad(torch.stack(grid, -1).flatten(0, 2), (0, axes - 3))

    def joint_positions(self) -> Tensor:
        """The prompt's tokens come first, and are all at the origin."""
        return torch.nn.functional.pad(self.positions(), (0, 0, self.text_tokens, 0))


Maker = Callable[[Call], Any]  # gives one argument, or None if the model should get none
