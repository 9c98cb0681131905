"""An episode as text or as pixels: a row of attention layers over a row of GELUs."""

import numpy as np
from numpy.typing import NDArray

from vitprune.core.errors import InputError
from vitprune.envs.dynamics import Episodes

RENDER_MODES = ["ansi", "rgb_array"]
KEPT, REMOVED, CURRENT, AHEAD = range(4)
SIGNS = np.array(["#", "-", "?", "."])
COLOURS = np.array([(47, 111, 159), (214, 96, 77), (240, 190, 60), (225, 225, 225)], dtype=np.uint8)
CELL_PIXELS, GAP_PIXELS = 32, 2

Frame = str | NDArray[np.uint8]


def check_render_mode(mode: str | None) -> None:
    if mode not in (None, *RENDER_MODES):
        raise InputError(f"render_mode is None, {' or '.join(RENDER_MODES)}, not {mode!r}.")


def draw(episodes: Episodes, index: int, mode: str) -> Frame:
    mask, sites = episodes.masks[index], np.arange(episodes.problem.sites)
    states = np.select([sites > episodes.site, sites == episodes.site, mask], [AHEAD, CURRENT, REMOVED], KEPT)
    rows = states.reshape(-1, 2).T
    if mode == "rgb_array":
        cells = np.full((*rows.shape, CELL_PIXELS, CELL_PIXELS, 3), 255, dtype=np.uint8)
        cells[:, :, GAP_PIXELS:-GAP_PIXELS, GAP_PIXELS:-GAP_PIXELS] = COLOURS[rows][:, :, None, None]
        return np.vstack([np.hstack(list(row)) for row in cells])
    outcome = episodes.problem.outcome(mask)
    attention, gelu = (" ".join(row) for row in SIGNS[rows])
    predicted = f"{1 / outcome.latency_share:.2f}x, {outcome.accuracy:.1f}%"
    return f"attention {attention}\nGELU      {gelu}\npredicted {predicted}\n"
