"""Q-networks: linear, MLP, convolutional and Impala, as one flax module."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdqn import layers
from jaxdqn.backend.cpu_forms import materialize

# (filters, size, stride) of each convolution, on Atari's usual frames. None is padded, and there is no pooling.
CONVOLUTIONS = {
    "conv": ((16, 3, 1),),
    "atari2013": ((16, 8, 4), (32, 4, 2)),
    "atari_light": ((16, 8, 4), (32, 4, 2)),
    "atari2015": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
}
IMPALA_STAGES = (16, 32, 32)  # Filters.
FIXED_HIDDEN = {"linear": (), "atari2013": (256,), "atari2015": (512,), "impala": (256,)}
_BLOCKS = 21  # Along a side of a frame, for the first convolution.
_DIFFERENCES_SCALE = 2 / 255
_CHANGE_GAIN = 4  # Few pixels change between frames, and at small sizes only faintly. The scenery would drown them.


class _Gains(NamedTuple):
    convolutions: float = 1.0
    output_spread: float = 1.0
    slowing: float = 1.0  # Adam's steps have one size, so a layer with larger weights and the same outputs is slower.


# He's gain. At the rate that suits the torso, the top layers' noise would drown the gaps between actions.
_QUICK_GAINS = _Gains(convolutions=6**0.5, output_spread=0.02, slowing=4)


def dueling_q(value: Array, advantages: Array) -> Array:
    """Q-values from a state `value` (...) and `advantages` (..., actions), which are centred on their mean."""
    return value[..., None] + advantages - advantages.mean(-1, keepdims=True)


def frame_differences(stacks: Array) -> Array:
    """4 (frame - next frame), and the newest less its mean: uint8 (batch, stack, height, width) -> int16."""
    frames = materialize(stacks).reshape(*stacks.shape[:2], -1).astype(jnp.int16)
    newest = frames[:, -1:]
    mean = (newest.sum(-1, jnp.int32, keepdims=True) // newest.shape[-1]).astype(jnp.int16)
    later = jnp.concatenate([frames[:, 1:], jnp.broadcast_to(mean, newest.shape)], 1)
    gains = np.array([_CHANGE_GAIN] * (stacks.shape[1] - 1) + [1], np.int16)
    return materialize((frames - later) * gains[None, :, None]).reshape(stacks.shape)


class QNetwork(nn.Module):
    """Observations (batch, ...) -> float32 Q-values (batch, num_actions), with ReLU between the layers.

    Without `convolutions` or `stages`, an observation is any pytree, flattened and joined. With them it is one image.
    Applied with `mutable="intermediates"`, it also returns each layer's `activations`.

    Attributes:
        stages: The filters of Impala's stages, each a convolution, a pooling and two residual blocks.
        frames: Observations are stacks of frames, (batch, stack, height, width) from 0 to 255. Otherwise an image is
            (batch, height, width, channels).
        differences: The network sees their `frame_differences`.
        quick_start: For short runs at high rates. The convolutions have He's gain, the dense layers are normalised, and
            the outputs start near 0. Under Adam, the layers after the first dense one learn at a quarter of the rate.
        bounds: The lowest and the highest value of each number in an observation, which are mapped to -1 and 1.
        dtype, forward_mode: As for `layers.Dense`.
    """

    num_actions: int
    hidden: tuple[int, ...] = ()
    convolutions: tuple[tuple[int, int, int], ...] = ()
    stages: tuple[int, ...] = ()
    frames: bool = False
    differences: bool = False
    quick_start: bool = False
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    dueling: bool = False
    layer_norm: bool = False
    dtype: Any = jnp.float32
    forward_mode: bool = True

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        def dense(x: Array, features: int, name: str, spread: float = 1.0) -> Array:
            return layers.Dense(features, spread, self.dtype, self.forward_mode, name=name)(x)

        gains = _QUICK_GAINS if self.quick_start else _Gains()
        if self.bounds is not None:
            low, high = (jnp.array(end, jnp.float32).reshape(1, *obs.shape[1:]) for end in self.bounds)
            obs = (obs - low) * (2 / (high - low)) - 1
        scale = 1 / 255 if self.frames else 1.0
        if self.differences:
            obs, scale = frame_differences(obs), _DIFFERENCES_SCALE
        if self.convolutions or self.stages:
            x = self._torso(obs, scale, gains.convolutions).reshape(len(obs), -1)
        else:
            x = jnp.concatenate([leaf.astype(self.dtype).reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)], -1)
            x = x * scale if self.frames else x
        for number, width in enumerate(self.hidden):
            x = dense(x, width, f"hidden_{number}", gains.slowing if number else 1)
            x = self._activate(x, normalize=self.quick_start)
        outputs = dense(x, self.num_actions + self.dueling, "output", gains.output_spread * gains.slowing)
        outputs /= gains.slowing
        return dueling_q(outputs[:, 0], outputs[:, 1:]) if self.dueling else outputs

    @nn.nowrap
    def _torso(self, images: Array, scale: float, gain: float) -> Array:
        def conv(x: Array, name: str, features: int, size: int = 3, stride: int = 1, padding: int = 0) -> Array:
            first = x is images
            shape = features, size, stride, padding, first and self.frames
            return layers.Conv(*shape, gain * (scale if first else 1.0), self.dtype, self.forward_mode, name=name)(x)

        x = images
        for number, sizes in enumerate(self.convolutions):
            x = self._activate(conv(x, f"conv_{number}", *sizes))
        for number, filters in enumerate(self.stages):
            padded = functools.partial(conv, features=filters, padding=1)
            x = layers.max_pool(padded(x, f"stage_{number}"))
            for block in (f"block_{number}a", f"block_{number}b"):
                x += padded(self._activate(padded(self._activate(x), f"{block}_0")), f"{block}_1")
        return self._activate(x) if self.stages else x

    @nn.nowrap
    def _activate(self, x: Array, *, normalize: bool = False) -> Array:
        x = layers.relu((nn.LayerNorm()(x) if self.layer_norm or normalize else x).astype(self.dtype))
        self.sow("intermediates", "activations", x)
        return x


def make_network(
    name: str,
    num_actions: int,
    hidden: tuple[int, ...] = (64, 64),
    *,
    torso_width: int = 1,
    frame_size: int = 84,
    **options: Any,
) -> QNetwork:
    """The network `mlp`, `linear`, `conv`, `impala`, `atari_light`, `atari2013` or `atari2015`.

    `torso_width` multiplies every convolution's filters. The first one of the Atari networks shrinks and grows with
    `frame_size`, a multiple of 21, so that the later layers keep their shapes. `options` are attributes of `QNetwork`.
    """
    options.setdefault("frames", name.startswith("atari"))
    options.setdefault("quick_start", name == "atari_light")
    convolutions = [(filters * torso_width, size, stride) for filters, size, stride in CONVOLUTIONS.get(name, ())]
    if name.startswith("atari"):
        convolutions[0] = (convolutions[0][0], 2 * (frame_size // _BLOCKS), frame_size // _BLOCKS)
    stages = tuple(filters * torso_width for filters in IMPALA_STAGES if name == "impala")
    return QNetwork(num_actions, FIXED_HIDDEN.get(name, hidden), tuple(convolutions), stages, **options)
