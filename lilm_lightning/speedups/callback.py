"""The callback that turns the changes on."""

import os
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lilm_lightning.errors import UserError
from lilm_lightning.model import LilmModel
from lilm_lightning.speedups.cast_once import drop_casts, use_cast_once
from lilm_lightning.speedups.float8 import use_float8_feed_forward
from lilm_lightning.speedups.micro_batch import fit_micro_batches
from lilm_lightning.speedups.stream import use_bf16_stream, use_fused_sums
from lilm_lightning.training import LilmModule
from lilm_lightning.training.strategies import FSDP2Strategy


class Speedups(Callback):
    """Changes how training computes. Validation, checkpoints and exports stay as they are.

    Args:
        bf16_stream: Keep the residual stream in bf16. This changes the numbers.
        cast_once: Cast the weights once a step, and add up their gradients inside the products.
        fused_sums: Add each layer's output to the stream in the kernel of the next norm.
        fit_micro_batch: Take the largest micro-batch that fits the device.
        conv_kernel: One Triton kernel for the convolution and its SiLU.
        gate_kernel: SwiGLU's gate in the epilogue of Triton products.
        fp8_feed_forward: SwiGLU's products in fp8. This changes the numbers.
    """

    def __init__(
        self,
        bf16_stream: bool = False,
        cast_once: bool = False,
        fused_sums: bool = False,
        fit_micro_batch: bool = False,
        conv_kernel: bool = False,
        gate_kernel: bool = False,
        fp8_feed_forward: bool = False,
    ) -> None:
        if gate_kernel and fp8_feed_forward:
            raise ValueError(
                "gate_kernel and fp8_feed_forward replace the same products. Drop one."
            )
        self.bf16_stream, self.cast_once, self.fused_sums = bf16_stream, cast_once, fused_sums
        self.conv_kernel, self.gate_kernel = conv_kernel, gate_kernel
        self.fit_micro_batch, self.fp8_feed_forward = fit_micro_batch, fp8_feed_forward

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        module = cast(LilmModule, pl_module)
        if module.config.has_user_layers:
            raise UserError("Speedups knows only lilm's own layers.\nRemove the callback.")
        if module.model.tuning:  # Some of them read a matrix and would pass over its adapter.
            raise UserError("Speedups needs the whole model to train.\nRemove the callback.")
        needs_bf16 = self.bf16_stream or self.fp8_feed_forward
        if needs_bf16 and trainer.precision != "bf16-mixed":
            raise UserError(
                "bf16_stream and fp8_feed_forward need bf16.\nGive trainer.precision bf16-mixed."
            )
        is_cuda = trainer.strategy.root_device.type == "cuda"
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        can_run_kernels = (is_cuda and "16" in trainer.precision) or is_interpreted
        if (self.conv_kernel or self.gate_kernel) and not can_run_kernels:
            raise UserError("conv_kernel and gate_kernel need CUDA and 16 bits.\nTurn them off.")
        if self.fit_micro_batch:
            fit_micro_batches(trainer, module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_sharded = isinstance(trainer.strategy, FSDP2Strategy)
        self.apply(cast(LilmModule, pl_module).model, is_sharded=is_sharded)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if self.cast_once:
            drop_casts(cast(LilmModule, pl_module).model)

    def apply(self, model: LilmModel, *, is_sharded: bool = False) -> None:
        """Change a model that is on its device."""
        if self.bf16_stream:
            use_bf16_stream(model)
        if self.fused_sums:
            use_fused_sums(model)
        # FSDP casts the weights as it gathers them, and adds up their gradients itself.
        if self.cast_once and not is_sharded:
            use_cast_once(model)
        if self.fp8_feed_forward:
            use_float8_feed_forward(model)
        # Only CUDA builds of torch bring Triton.
        if self.conv_kernel:
            from lilm_lightning.speedups.conv_kernel import use_conv_kernel

            use_conv_kernel(model)
        if self.gate_kernel:
            from lilm_lightning.speedups.gate_kernel import use_gate_kernel

            use_gate_kernel(model)
