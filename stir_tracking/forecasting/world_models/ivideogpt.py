"""iVideoGPT: one LLaMA over many tokens per context frame and few per future frame, with a head on its hidden state."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM
from vector_quantize_pytorch import VectorQuantize

from stir_tracking.forecasting.world_models.base import (
    FrameAutoencoder,
    WorldModel,
    build_mlp,
    compute_velocity_loss,
    concatenate_context,
)
from stir_tracking.forecasting.world_models.sizes import CONTEXT_LENGTH, FUTURE_LENGTH, WorldModelSizes

PATCH_SIDE = 4  # latent cells per dynamics token, along each axis


class CompressiveTokenizer(nn.Module):
    """Encodes and decodes a future frame conditioned on the context, so its few tokens need hold only the change."""

    def __init__(self, sizes: WorldModelSizes) -> None:
        super().__init__()
        stacked_width = (1 + CONTEXT_LENGTH) * sizes.latent
        hidden_width = 2 * sizes.coder_width
        self.frames = FrameAutoencoder(sizes)
        self.context_book = VectorQuantize(sizes.latent, sizes.codes, dead_code_threshold_ratio=0.1)
        self.dynamics_book = VectorQuantize(sizes.latent, sizes.codes, dead_code_threshold_ratio=0.1)
        self.squeeze = nn.Conv2d(stacked_width, sizes.latent, PATCH_SIDE, PATCH_SIDE)
        self.expand = nn.ConvTranspose2d(sizes.latent, sizes.latent, PATCH_SIDE, PATCH_SIDE)
        self.merge = nn.Sequential(
            nn.Conv2d(stacked_width, hidden_width, 3, 1, 1), nn.SiLU(), nn.Conv2d(hidden_width, sizes.latent, 3, 1, 1)
        )

    def quantize_context(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _quantize_latents(self.context_book, latents[:, :CONTEXT_LENGTH])

    def quantize_dynamics(self, latents: Tensor, context_vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        compressed = self.squeeze(concatenate_context(latents[:, CONTEXT_LENGTH:], context_vectors).flatten(0, 1))
        return _quantize_latents(self.dynamics_book, compressed.unflatten(0, (len(latents), -1)))

    def decode_dynamics(self, dynamics_vectors: Tensor, context_vectors: Tensor) -> Tensor:
        batch_shape = (len(context_vectors), -1)
        expanded = self.expand(dynamics_vectors.flatten(0, 1)).unflatten(0, batch_shape)
        change = self.merge(concatenate_context(expanded, context_vectors).flatten(0, 1)).unflatten(0, batch_shape)
        return self.frames.decode_latents(context_vectors[:, -1:] + change)


class IVideoGpt(WorldModel):
    coder: CompressiveTokenizer

    def __init__(self, sizes: WorldModelSizes, is_joint: bool) -> None:
        super().__init__(sizes, is_joint)
        width = sizes.width
        self.coder = CompressiveTokenizer(sizes)
        self._patch_shape = tuple(side // PATCH_SIDE for side in self.latent_shape)
        self._separator_token = 2 * sizes.codes
        self._frame_start_token = 2 * sizes.codes + 1
        config = LlamaConfig(
            vocab_size=2 * sizes.codes + 2,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            attention_dropout=0.1 if sizes.layers > 2 else 0.0,
        )
        self.transformer = LlamaForCausalLM(config)
        self.read_points = build_mlp(2, width, width, activation=nn.SiLU)
        self.dropped = nn.Parameter(torch.zeros(width))  # the embedding of a masked point
        self.write_points = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Dropout(0.1), nn.Linear(width, 2), nn.Sigmoid()
        )

    def compute_autoencoder_loss(self, video: Tensor) -> Tensor:
        video = video[:, [*range(CONTEXT_LENGTH), CONTEXT_LENGTH + int(torch.randint(FUTURE_LENGTH, ()))]]
        latents = self.coder.frames.encode_video(video)
        context_vectors, _, context_commitment = self.coder.quantize_context(latents)
        dynamics_vectors, _, dynamics_commitment = self.coder.quantize_dynamics(latents, context_vectors)
        first_frame = self.coder.frames.decode_latents(context_vectors[:, :1])
        future_frame = self.coder.decode_dynamics(dynamics_vectors, context_vectors)
        reconstruction_loss = F.l1_loss(torch.cat([first_frame, future_frame], 1), video[:, [0, -1]])
        return reconstruction_loss + 0.1 * (context_commitment + dynamics_commitment).sum()

    def compute_losses(self, video: Tensor, history: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.coder.frames.encode_video(video)
        context_vectors, context_tokens, _ = self.coder.quantize_context(latents)
        tokens = self.coder.quantize_dynamics(latents, context_vectors)[1]
        future = self._embed_tokens(F.pad(tokens + self.sizes.codes, (1, 0), value=self._frame_start_token))
        sequence = torch.cat([self._build_prompt(context_tokens, history), future.flatten(1, 2)], 1)
        states = self.transformer.model(inputs_embeds=sequence, use_cache=False).last_hidden_state
        states = states[:, -future.shape[1] * future.shape[2] :].view_as(future)
        predicted = self.write_points(states[:, :, 0])
        trajectory = torch.cat([points[:, CONTEXT_LENGTH - 1, None], predicted], 1)
        velocity_loss = compute_velocity_loss(trajectory, points[:, CONTEXT_LENGTH - 1 :])
        video_loss = F.cross_entropy(self._compute_logits(states[:, :, :-1]).flatten(0, 2), tokens.flatten())
        return video_loss, F.smooth_l1_loss(predicted, points[:, CONTEXT_LENGTH:]) + 0.1 * velocity_loss

    def predict_points(self, context: Tensor, history: Tensor) -> Tensor:
        return self._generate_tokens(context, history, FUTURE_LENGTH)[2]

    def predict_future(self, context: Tensor, history: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        context_vectors, tokens, points = self._generate_tokens(context, history, step_count)
        vectors = self.coder.dynamics_book.get_output_from_indices(tokens)
        vectors = vectors.unflatten(1, (step_count, *self._patch_shape)).movedim(-1, 2)
        return self.coder.decode_dynamics(vectors, context_vectors), points

    def _generate_tokens(self, context: Tensor, history: Tensor, step_count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Decode greedily. Return the context vectors, the tokens, and the point at each frame's start token."""
        context_vectors, context_tokens, _ = self.coder.quantize_context(self.coder.frames.encode_video(context))
        inputs = self._build_prompt(context_tokens, history)
        frame_start = self._embed_tokens(context_tokens.new_full((len(history), 1), self._frame_start_token))
        tokens_per_frame = math.prod(self._patch_shape)
        cache = DynamicCache()
        tokens = []
        points = []
        for index in range(step_count * tokens_per_frame):
            is_frame_start = index % tokens_per_frame == 0
            if is_frame_start:
                inputs = torch.cat([inputs, frame_start], 1)
            output = self.transformer.model(None, None, None, cache, inputs)  # the cache's keyword differs by release
            state = output.last_hidden_state[:, -1:]
            if is_frame_start:
                points.append(self.write_points(state))
            tokens.append(self._compute_logits(state).argmax(-1))
            inputs = self._embed_tokens(tokens[-1] + self.sizes.codes)
        return context_vectors, torch.cat(tokens, 1), torch.cat(points, 1)

    def _build_prompt(self, context_tokens: Tensor, history: Tensor) -> Tensor:
        embeddings = self._embed_tokens(F.pad(context_tokens, (1, 0), value=self._separator_token))
        point_embeddings = self.read_points(history[..., :2]).where(history[..., 2:] > 0, self.dropped)
        point_weight = 1 if self.is_joint else 0
        return (embeddings + point_weight * point_embeddings[:, :, None]).flatten(1, 2)[:, 1:]

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.transformer.model.embed_tokens(tokens)

    def _compute_logits(self, states: Tensor) -> Tensor:
        """Return the logits of the dynamics tokens only."""
        return self.transformer.lm_head(states)[..., self.sizes.codes : self._separator_token]


def _quantize_latents(codebook: VectorQuantize, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return vectors in the shape of `latents`, tokens (batch, frames, cells), and the commitment loss."""
    cells = latents.movedim(2, -1)
    vectors, tokens, commitment_loss = codebook(cells.flatten(1, 3))
    return vectors.view(cells.shape).movedim(-1, 2), tokens.view(*latents.shape[:2], -1), commitment_loss
