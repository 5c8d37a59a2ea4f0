"""HieraSurg, as the benchmark uses it: latent diffusion with the context latents fixed, and an MLP trajectory head."""

from functools import cached_property

import torch
import torch.nn.functional as F
from diffusers import CogVideoXTransformer3DModel, DPMSolverMultistepScheduler
from torch import Tensor, nn

from stir_tracking.forecasting.world_models.base import FrameAutoencoder, WorldModel, build_mlp
from stir_tracking.forecasting.world_models.sizes import ANCHOR_COUNT, CONTEXT_LENGTH, FUTURE_LENGTH, WorldModelSizes

FRAMES_PER_LATENT = 4
CONTEXT_LATENT_COUNT = 2
LATENT_COUNT = 6
# The first and last frames are repeated, so that no latent mixes context and future frames.
PADDED_FRAME_INDICES = [0, 0, 0, *range(ANCHOR_COUNT), ANCHOR_COUNT - 1]


class HieraSurg(WorldModel):
    coder: FrameAutoencoder

    def __init__(self, sizes: WorldModelSizes, is_joint: bool) -> None:
        super().__init__(sizes, is_joint)
        head_width = sizes.head_width
        self.coder = FrameAutoencoder(sizes, FRAMES_PER_LATENT)
        self.transformer = CogVideoXTransformer3DModel(
            sizes.heads,
            sizes.width // sizes.heads,
            sizes.latent,
            sizes.latent,
            time_embed_dim=min(sizes.width, 512),
            text_embed_dim=1,
            num_layers=sizes.layers,
            sample_height=self.latent_shape[0],
            sample_width=self.latent_shape[1],
            sample_frames=FRAMES_PER_LATENT * (LATENT_COUNT - 1) + 1,
            max_text_seq_length=1,
        )
        self.read_context = nn.Sequential(nn.LayerNorm(sizes.latent), build_mlp(sizes.latent, head_width, head_width))
        self.read_points = build_mlp(3 * CONTEXT_LENGTH, head_width, head_width)
        head_mlp = build_mlp(2 * head_width, head_width, head_width, 2 * FUTURE_LENGTH)
        self.write_points = nn.Sequential(nn.LayerNorm(2 * head_width), head_mlp, nn.Sigmoid())

    @cached_property
    def scheduler(self) -> DPMSolverMultistepScheduler:
        return DPMSolverMultistepScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", prediction_type="v_prediction"
        )

    def compute_autoencoder_loss(self, video: Tensor) -> Tensor:
        return self.coder.compute_loss(video)

    def compute_losses(self, video: Tensor, history: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        latents = self.coder.encode_video(video[:, PADDED_FRAME_INDICES])
        context_latents, future = latents.tensor_split([CONTEXT_LATENT_COUNT], 1)
        timesteps = torch.randint(len(self.scheduler.alphas_cumprod), (len(video),))
        alpha = self.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1, 1).to(video.device)
        noise = torch.randn_like(future)
        noisy = alpha.sqrt() * future + (1 - alpha).sqrt() * noise
        # The error of v equals that of the clean latent, weighted by 1 / (1 - alpha).
        target = alpha.sqrt() * noise - (1 - alpha).sqrt() * future
        video_loss = F.mse_loss(self._run_denoiser(context_latents, noisy, timesteps), target)
        return video_loss, F.smooth_l1_loss(self._run_head(context_latents, history), points[:, CONTEXT_LENGTH:])

    def predict_points(self, context: Tensor, history: Tensor) -> Tensor:
        return self._run_head(self._encode_context(context), history)

    def predict_future(self, context: Tensor, history: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        context_latents = self._encode_context(context)
        shape = (len(context), LATENT_COUNT - CONTEXT_LATENT_COUNT, *context_latents.shape[2:])
        future = torch.randn(shape, device=context.device)
        self.scheduler.set_timesteps(self.sizes.sampling_steps)
        for timestep in self.scheduler.timesteps:
            output = self._run_denoiser(context_latents, future, timestep.expand(len(context)))
            future = self.scheduler.step(output, timestep, future).prev_sample
        return self.coder.decode_latents(future), self._run_head(context_latents, history)

    def _encode_context(self, context: Tensor) -> Tensor:
        return self.coder.encode_video(context[:, PADDED_FRAME_INDICES[: FRAMES_PER_LATENT * CONTEXT_LATENT_COUNT]])

    def _run_denoiser(self, context_latents: Tensor, noisy: Tensor, timesteps: Tensor) -> Tensor:
        empty_prompt = context_latents.new_zeros(len(noisy), 1, 1)
        output = self.transformer(torch.cat([context_latents, noisy], 1), empty_prompt, timesteps.to(noisy.device))
        return output.sample[:, CONTEXT_LATENT_COUNT:]

    def _run_head(self, context_latents: Tensor, history: Tensor) -> Tensor:
        context_features = self.read_context(context_latents.mean((3, 4))).mean(1).expand(len(history), -1)
        features = torch.cat([context_features, self.read_points(history.flatten(1))], 1)
        return self.write_points(features).view(-1, FUTURE_LENGTH, 2)
