"""Gridworld boards as text and as images."""

import numpy as np
from jax.typing import ArrayLike

SYMBOLS = "P+-W"  # Player, goal, pit, wall.
COLOURS = np.array([(0, 114, 178), (0, 158, 115), (213, 94, 0), (70, 70, 70)], np.uint8)


def render_text(board: ArrayLike, size: int) -> str:
    """`size` lines with P for the player, + the goal, - the pit and W the wall."""
    cells = np.full(size * size, ".")
    for cell, symbol in reversed(list(zip(np.asarray(board), SYMBOLS, strict=True))):
        cells[cell] = symbol
    return "\n".join(" ".join(row) for row in cells.reshape(size, size))


def render_image(board: ArrayLike, size: int, cell_pixels: int = 64) -> np.ndarray:
    """uint8 RGB (size * cell_pixels, size * cell_pixels, 3): a blue player, green goal, orange pit and grey wall."""
    player, *layout = np.asarray(board)
    tiles = np.full((size * size, cell_pixels, cell_pixels, 3), 245, np.uint8)
    tiles[layout] = COLOURS[1:, None, None]
    offset = np.linspace(-1, 1, cell_pixels)
    tiles[player, np.hypot(*np.meshgrid(offset, offset)) < 0.65] = COLOURS[0]
    tiles[:, 0] = tiles[:, :, 0] = tiles[:, -1] = tiles[:, :, -1] = 200
    return tiles.reshape(size, size, cell_pixels, cell_pixels, 3).swapaxes(1, 2).reshape(size * cell_pixels, -1, 3)
