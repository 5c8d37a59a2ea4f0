"""VideoGPT: 3D VQ tokens, a causal transformer that attends to the context, and a GRU trajectory head."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache, GPT2Config, GPT2LMHeadModel
from vector_quantize_pytorch import VectorQuantize

from stir_tracking.forecasting.world_models.base import WorldModel, build_mlp
from stir_tracking.forecasting.world_models.sizes import ANCHOR_COUNT, CONTEXT_LENGTH, FUTURE_LENGTH, WorldModelSizes

FRAMES_PER_TOKEN = 4


class ResidualBlock3d(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.BatchNorm3d(width), nn.ReLU(), nn.Conv3d(width, width, 3, 1, 1), nn.ReLU(), nn.Conv3d(width, width, 1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class VideoGpt(WorldModel):
    coder: nn.ModuleDict

    def __init__(self, sizes: WorldModelSizes, is_joint: bool) -> None:
        super().__init__(sizes, is_joint)
        video_kernel = (FRAMES_PER_TOKEN, sizes.cell, sizes.cell)
        frame_kernel = (1, sizes.cell, sizes.cell)
        width = sizes.coder_width
        head_width = sizes.head_width
        cell_count = math.prod(self.latent_shape)

        def build_blocks(block_width: int) -> list[nn.Module]:
            return [ResidualBlock3d(block_width) for _ in range(sizes.layers // 2)]

        encoder = nn.Sequential(
            nn.Conv3d(3, width, video_kernel, video_kernel), *build_blocks(width), nn.Conv3d(width, sizes.latent, 1)
        )
        codebook = VectorQuantize(
            sizes.latent, sizes.codes, decay=0.99, dead_code_threshold_ratio=0.1, commitment_weight=0.25
        )
        decoder = nn.Sequential(
            nn.Conv3d(sizes.latent, width, 1),
            *build_blocks(width),
            nn.ConvTranspose3d(width, 3, video_kernel, video_kernel),
        )
        self.coder = nn.ModuleDict({"encoder": encoder, "codebook": codebook, "decoder": decoder})

        self.context = nn.Sequential(nn.Conv3d(3, head_width, frame_kernel, frame_kernel), *build_blocks(head_width))
        self.context_places = nn.Parameter(
            0.02 * torch.randn(CONTEXT_LENGTH * cell_count, sizes.width)
        )  # position embeddings
        self.widen = nn.Linear(head_width, sizes.width)
        dropout = 0.2 if sizes.layers > 2 else 0.0
        config = GPT2Config(
            vocab_size=sizes.codes + 1,
            n_positions=ANCHOR_COUNT // FRAMES_PER_TOKEN * cell_count + 1,
            n_embd=sizes.width,
            n_layer=sizes.layers,
            n_head=sizes.heads,
            resid_pdrop=dropout,
            embd_pdrop=0.0,
            attn_pdrop=1.5 * dropout,
            add_cross_attention=True,
            bos_token_id=sizes.codes,
            eos_token_id=None,
        )
        self.transformer = GPT2LMHeadModel(config)
        self.read_points = nn.Sequential(nn.Linear(3, head_width), nn.LayerNorm(head_width), nn.GELU())
        self.gru = nn.GRU(head_width, head_width, batch_first=True)
        head_mlp = build_mlp(head_width, head_width, 2 * FUTURE_LENGTH)
        self.write_points = nn.Sequential(nn.LayerNorm(head_width), head_mlp, nn.Sigmoid())

    def compute_autoencoder_loss(self, video: Tensor) -> Tensor:
        vectors, _, commitment_loss = self._quantize_video(video)
        return F.mse_loss(self._decode_vectors(vectors), video) / (4 * 0.06) + commitment_loss.sum()

    def compute_losses(self, video: Tensor, history: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        features = self.context(video[:, :CONTEXT_LENGTH].transpose(1, 2))
        tokens = self._quantize_video(video)[1]
        input_tokens = F.pad(tokens[:, :-1], (1, 0), value=self.sizes.codes)
        memory = self._build_memory(features)
        logits = self.transformer(input_tokens, encoder_hidden_states=memory, use_cache=False).logits
        video_loss = F.cross_entropy(logits.mT, tokens)
        return video_loss, 10 * F.smooth_l1_loss(self._run_head(features, history), points[:, CONTEXT_LENGTH:])

    def predict_points(self, context: Tensor, history: Tensor) -> Tensor:
        return self._run_head(self.context(context.transpose(1, 2)), history)

    def predict_future(self, context: Tensor, history: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        features = self.context(context.transpose(1, 2))
        memory = self._build_memory(features)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        tokens = [torch.full((len(context), 1), self.sizes.codes, device=context.device)]
        for _ in range(math.ceil((CONTEXT_LENGTH + step_count) / FRAMES_PER_TOKEN) * math.prod(self.latent_shape)):
            output = self.transformer(tokens[-1], cache, encoder_hidden_states=memory, use_cache=True)
            tokens.append(output.logits[:, -1, :-1].softmax(-1).multinomial(1))
        vectors = cast(Any, self.coder["codebook"]).get_output_from_indices(torch.cat(tokens[1:], 1))
        return self._decode_vectors(vectors)[:, CONTEXT_LENGTH:], self._run_head(features, history)

    def _quantize_video(self, video: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the codebook vectors, the tokens and the commitment loss."""
        return self.coder["codebook"](self.coder["encoder"](video.transpose(1, 2)).flatten(2).mT)

    def _decode_vectors(self, vectors: Tensor) -> Tensor:
        return self.coder["decoder"](vectors.mT.unflatten(2, (-1, *self.latent_shape))).transpose(1, 2)

    def _build_memory(self, features: Tensor) -> Tensor:
        return self.widen(features.flatten(2).mT) + self.context_places

    def _run_head(self, features: Tensor, history: Tensor) -> Tensor:
        _, final_state = self.gru(features.mean((3, 4)).mT + self.read_points(history))
        return self.write_points(final_state[0]).view(-1, FUTURE_LENGTH, 2)
