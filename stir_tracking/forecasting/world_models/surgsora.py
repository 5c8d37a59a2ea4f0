"""SurgSora, as the benchmark uses it: EDM diffusion with the context stacked in channels, and a query decoder."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from diffusers import EDMEulerScheduler, UNetSpatioTemporalConditionModel
from torch import Tensor, nn

from stir_tracking.forecasting.world_models.base import (
    FrameAutoencoder,
    WorldModel,
    build_mlp,
    compute_velocity_loss,
    concatenate_context,
)
from stir_tracking.forecasting.world_models.sizes import CONTEXT_LENGTH, FUTURE_LENGTH, WorldModelSizes

MAX_SIGMA = 700.0
LOG_SIGMA_DISTRIBUTION = (0.7, 1.6)  # mean and standard deviation in training, as for Stable Video Diffusion
CONTEXT_DROPOUT = 0.1
FIXED_CONDITIONS = (6, 127, 0.02)  # frame rate, motion bucket, noise level


class SurgSora(WorldModel):
    coder: FrameAutoencoder

    def __init__(self, sizes: WorldModelSizes, is_joint: bool) -> None:
        super().__init__(sizes, is_joint)
        head_width = sizes.head_width
        self.coder = FrameAutoencoder(sizes)
        multipliers = (1, 2, 4, 4)[: 2 * sizes.layers]
        attention_count = len(multipliers) - 1
        self.unet = UNetSpatioTemporalConditionModel(
            in_channels=(1 + CONTEXT_LENGTH) * sizes.latent,
            out_channels=sizes.latent,
            down_block_types=("CrossAttnDownBlockSpatioTemporal",) * attention_count + ("DownBlockSpatioTemporal",),
            up_block_types=("UpBlockSpatioTemporal",) + ("CrossAttnUpBlockSpatioTemporal",) * attention_count,
            block_out_channels=tuple(sizes.width * multiplier for multiplier in multipliers),
            layers_per_block=sizes.layers,
            cross_attention_dim=head_width,
            num_attention_heads=tuple(sizes.heads * multiplier for multiplier in multipliers),
        )
        self.read_frames = nn.Linear(sizes.latent * math.prod(self.latent_shape), head_width)  # replaces CLIP
        self.read_points = build_mlp(2, head_width, head_width, activation=nn.SiLU)
        self.roles = nn.Parameter(0.02 * torch.randn(2 * CONTEXT_LENGTH, head_width))  # position embeddings
        self.queries = nn.Parameter(0.02 * torch.randn(FUTURE_LENGTH, head_width))
        self.head = nn.Transformer(head_width, 8, 2, 2, 4 * head_width, 0.0, "gelu", batch_first=True)
        self.write_points = nn.Sequential(nn.Linear(head_width, 2), nn.Sigmoid())

    @cached_property
    def scheduler(self) -> EDMEulerScheduler:
        return EDMEulerScheduler(sigma_max=MAX_SIGMA, sigma_data=1.0, prediction_type="v_prediction")

    def compute_autoencoder_loss(self, video: Tensor) -> Tensor:
        return self.coder.compute_loss(video)

    def compute_losses(self, video: Tensor, history: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        context_latents, future = self.coder.encode_video(video).tensor_split([CONTEXT_LENGTH], 1)
        predicted, token = self._run_head(context_latents, history)
        sigma = torch.empty_like(future[:, :1, :1, :1, :1]).log_normal_(*LOG_SIGMA_DISTRIBUTION)
        sigma.clamp_(0.002, MAX_SIGMA)
        noisy = future + sigma * torch.randn_like(future)
        context_mask = torch.rand_like(sigma) > CONTEXT_DROPOUT
        scaled = self.scheduler.precondition_inputs(noisy, sigma)
        output = self._run_denoiser(scaled, sigma.flatten(), context_latents * context_mask, token)
        denoised = self.scheduler.precondition_outputs(noisy, output, sigma)
        video_loss = ((denoised - future).square() * (1 + sigma**-2)).mean()
        target = points[:, CONTEXT_LENGTH:]
        return video_loss, 10 * F.smooth_l1_loss(predicted, target) + compute_velocity_loss(predicted, target)

    def predict_points(self, context: Tensor, history: Tensor) -> Tensor:
        return self._run_head(self.coder.encode_video(context), history)[0]

    def predict_future(self, context: Tensor, history: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        context_latents = self.coder.encode_video(context)
        points, token = self._run_head(context_latents, history)
        self.scheduler.set_timesteps(self.sizes.sampling_steps)
        shape = (len(context), FUTURE_LENGTH, *context_latents.shape[2:])
        future = torch.randn(shape, device=context.device) * self.scheduler.init_noise_sigma
        for timestep, sigma in zip(self.scheduler.timesteps, self.scheduler.sigmas.to(context.device), strict=False):
            scaled = self.scheduler.scale_model_input(future, timestep)
            output = self._run_denoiser(scaled, sigma.expand(len(context)), context_latents, token)
            future = self.scheduler.step(output, timestep, future).prev_sample
        return self.coder.decode_latents(future[:, :step_count]), points

    def _run_denoiser(self, scaled: Tensor, sigma: Tensor, context_latents: Tensor, token: Tensor) -> Tensor:
        inputs = concatenate_context(scaled, context_latents)
        conditions = scaled.new_tensor(FIXED_CONDITIONS).expand(len(scaled), -1)
        return self.unet(inputs, self.scheduler.precondition_noise(sigma), token, conditions).sample

    def _run_head(self, context_latents: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points, and the UNet's one conditioning token, through which the points affect the video."""
        frame_features = self.read_frames(context_latents.flatten(2)).expand(len(history), -1, -1)
        frame_features = frame_features / math.sqrt(self.sizes.head_width)
        point_features = self.read_points(history[..., :2].where(history[..., 2:] > 0, -1))
        memory = self.head.encoder(torch.cat([frame_features, point_features], 1) + self.roles)
        points = self.write_points(self.head.decoder(self.queries.expand(len(memory), -1, -1), memory))
        conditioning = torch.cat([frame_features, memory[:, CONTEXT_LENGTH:]], 1) if self.is_joint else frame_features
        return points, conditioning.mean(1, keepdim=True)
