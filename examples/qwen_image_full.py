"""The full 20B Qwen-Image on the meta device, with no weights: `rewriter show-matches` this file."""

import torch
from diffusers import QwenImageTransformer2DModel

with torch.device("meta"):
    model = QwenImageTransformer2DModel().bfloat16().eval()
    example_inputs = {
        "hidden_states": torch.empty(1, 64 * 64, 64, dtype=torch.bfloat16),
        "encoder_hidden_states": torch.empty(1, 77, 3584, dtype=torch.bfloat16),
        "timestep": torch.empty(1, dtype=torch.bfloat16),
        "img_shapes": [[(1, 64, 64)]],
    }
