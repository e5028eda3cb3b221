"""Procedural rendering of the demo's sprites and backgrounds."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

Color = tuple[int, int, int]
Pose = tuple[float, float, float]  # center x and y normalized to the frame, and tilt in radians

_SPRITE_SIZE = (400, 280)  # width and height of a sprite's canvas; sprites face right


def composite_sprite(
    image: np.ndarray, sprite: np.ndarray, pose: Pose, length: float, phase: float, upright: bool = False
) -> np.ndarray:
    """Draw a sprite `length` pixels wide onto `image`, deformed by a traveling wave. Return its H×W opacity."""
    height, width = image.shape[:2]
    scale = _SPRITE_SIZE[0] / abs(length)
    y, x = _make_coordinate_grid((width, height))
    x, y = (x - pose[0] * width) * scale * np.sign(length), (y - pose[1] * height) * scale
    u = x * np.cos(pose[2]) + y * np.sin(pose[2]) + _SPRITE_SIZE[0] / 2
    v = y * np.cos(pose[2]) - x * np.sin(pose[2]) + _SPRITE_SIZE[1] / 2
    if upright:
        u += 14 * (v / _SPRITE_SIZE[1]).clip(0, 1) ** 2 * np.sin(v / 28 - phase)
        v += 5 * np.sin(phase)
    else:
        v += 16 * (1 - u / _SPRITE_SIZE[0]).clip(0, 1) ** 2 * np.sin(u / 70 + phase)
    layer = cv2.remap(
        _apply_gaussian_blur(sprite, 0.3 * scale), u.astype(np.float32), v.astype(np.float32), cv2.INTER_LINEAR
    )
    image *= 1 - layer[..., 3:]
    image += layer[..., :3]
    return layer[..., 3]


def render_fish(rng: np.random.Generator, tint: Color) -> np.ndarray:
    """Render a clownfish as H×W×4 float32: RGB in 0…255 premultiplied by an opacity in 0…1."""
    y, x = _make_coordinate_grid(_SPRITE_SIZE)
    sprite, color, ink = np.zeros((*x.shape, 4), np.float32), np.array(tint), (28, 20, 24)

    def draw_fin(outline: list[tuple[int, int]], root: tuple[int, int], border_width: float = 3.5) -> None:
        shape = _rasterize_rounded_polygon(outline, _SPRITE_SIZE)
        rays = 0.9 + 0.1 * np.sin(34 * np.arctan2(y - root[1], x - root[0]))
        _blend_color(sprite, shape, ink)
        _blend_color(
            sprite,
            ((_apply_gaussian_blur(shape, border_width) - 0.86) * 14).clip(0, 1),
            np.add(color, (0, 22, 12)) * rays[..., None],
        )

    draw_fin([(112, 130), (52, 78), (8, 92), (2, 140), (8, 188), (52, 202), (112, 150)], (125, 140))
    draw_fin([(108, 128), (104, 62), (158, 48), (190, 66), (214, 30), (276, 34), (312, 92), (210, 120)], (230, 230))
    draw_fin([(112, 158), (108, 214), (156, 232), (190, 190)], (185, 130))
    draw_fin([(226, 190), (204, 250), (248, 252), (282, 196)], (275, 150))
    upper = [(78, 118), (122, 112), (190, 68), (290, 58), (364, 92), (398, 142)]
    body = _rasterize_rounded_polygon([*upper, (372, 184), (290, 222), (190, 214), (122, 168), (78, 162)], _SPRITE_SIZE)
    skin = color + ((y - 120) / 90).clip(-1, 1)[..., None] * (6, 36, 20)
    for center, half, bow in ((306, 14, 0.0042), (204, 17, -0.0024), (104, 8, 0.006)):
        distance = abs(x - center - bow * (y - 140) ** 2 + 3 * np.sin(y / 13)) - half
        _blend_color(skin, (4.5 - distance).clip(0, 1), ink)
        _blend_color(skin, (-distance).clip(0, 1), (252, 250, 244))
    bulge = _apply_gaussian_blur(body, 16)
    light = 0.56 + 0.44 * bulge + 7 * np.gradient(bulge, axis=0)
    scales = 0.03 * np.sin(x / 1.7 + 2.5 * abs(np.sin(y / 3.4))) + 0.025 * _generate_noise(rng, _SPRITE_SIZE, 20)
    _blend_color(sprite, body, skin * (light + scales)[..., None])
    draw_fin([(280, 150), (232, 138), (214, 166), (236, 194), (278, 172)], (296, 158), border_width=2)
    _blend_color(sprite, (2 - abs(y - 152 + (x - 372) ** 2 / 90)).clip(0, 1) * (x > 366) * body, (120, 40, 15))
    for cx, cy, radius, shade in ((352, 124, 14, (255, 214, 130)), (353, 124, 10, ink), (356, 120, 3.2, (255,) * 3)):
        _blend_color(sprite, (radius - np.hypot(x - cx, y - cy)).clip(0, 1), shade)
    return sprite


def render_jellyfish(rng: np.random.Generator) -> np.ndarray:
    """Render a jellyfish in the format of `render_fish`."""
    y, x = _make_coordinate_grid(_SPRITE_SIZE)
    sprite = np.zeros((*x.shape, 4), np.float32)
    for offset in np.linspace(-60, 60, 11):
        path = 200 + offset * (1.15 - y / 600) + 6 * np.sin(y / rng.uniform(11, 20) + rng.uniform(0, 6))
        half = (7 if abs(offset) < 25 else 3) * (1.25 - y / 280)
        reach = ((rng.uniform(235, 275) - y) / 25).clip(0, 1) * (y > 100)
        _blend_color(sprite, 0.9 * reach * (half - abs(x - path)).clip(0, 1), (222, 160 + abs(offset), 245))
    radius, angle = np.hypot((x - 200) / 84, (y - 108) / 94), np.arctan2(x - 200, y + 10)
    bell = (60 * (1 - radius)).clip(0, 1) * (114 + 8 * abs(np.sin(12 * angle)) - y).clip(0, 1)
    glow = np.exp(-((x - 178) ** 2 + (y - 52) ** 2) / 1100) + 0.5 * radius**6 + 0.1 * np.cos(24 * angle)
    _blend_color(sprite, 0.95 * bell, np.array((160, 80, 205)) + glow.clip(-1, 1)[..., None] * (85, 125, 50))
    return sprite


def render_sea(rng: np.random.Generator, water: Color, size: tuple[int, int]) -> np.ndarray:
    """Render sunlit water over far ridges, sand, weed and rocks, as H×W×3 float32 in 0…255."""
    width, height = size
    y, x = (axis / height for axis in _make_coordinate_grid(size))
    color, grain = np.array(water), _generate_noise(rng, size, height / 24)
    beams = np.interp(x + 0.35 * y, np.linspace(0, x.max() + 0.4, 40), rng.random(40) ** 3) * (1 - y) ** 2
    ripples = np.exp(-5 * abs(_generate_noise(rng, size, height / 9)))
    background = color * (1.08 - 0.6 * y + 0.03 * grain)[..., None]
    background += (70 * _apply_gaussian_blur(beams, height / 120) + 60 * ripples * (1 - y) ** 6)[..., None]
    for level, shade in ((0.58, 0.62), (0.72, 0.48)):
        ridge = level + 0.06 * _generate_noise(rng, size, height / 2.5)[0]
        _blend_color(background, 0.8 * ((y - ridge) * 50).clip(0, 1), color * (shade + 0.035 * grain)[..., None])
    sand = (0.5 * color + (98, 88, 48)) * (0.82 + 0.05 * grain + 0.2 * ripples)[..., None]
    _blend_color(background, ((y - 0.84 - 0.02 * _generate_noise(rng, size, height / 1.5)[0]) * 70).clip(0, 1), sand)
    for root in rng.uniform(0, x.max(), 7).repeat(3):
        along = (0.95 - y[:, :1]) / rng.uniform(0.2, 0.55)
        path = root + rng.normal(0, 0.06) * along + 0.018 * np.sin(7 * along + rng.uniform(0, 6))
        blade = (0.014 * np.sin(np.pi * along.clip(0, 1)).clip(0) ** 0.6 - abs(x - path)) * height
        _blend_color(
            background,
            blade.clip(0, 1),
            (0.3 * color + (12, rng.uniform(55, 100), 8)) * (0.65 + 0.5 * along)[..., None],
        )
    for cx, cy, radius in rng.uniform((0, 0.9, 0.04), (x.max(), 1.02, 0.11), (9, 3)):
        inside = 1 - np.hypot((x - cx) / 1.5, y - cy) / radius + 0.05 * grain
        light = 0.8 + 0.35 * ((cy - y) / radius).clip(-1, 1) + 0.1 * grain
        _blend_color(
            background, (inside * radius * height).clip(0, 1), (0.3 * color + rng.uniform(35, 65)) * light[..., None]
        )
    particles = _apply_gaussian_blur(rng.random((height, width)) > 0.9992, 0.8)
    return (background + 260 * particles[..., None]).astype(np.float32)


def render_title_card(size: tuple[int, int]) -> np.ndarray:
    width, height = size
    card = np.full((height, width, 3), (12, 24, 48), np.uint8)
    for text, scale, level in (("LIFE ON THE REEF", width / 400, 0.48), ("synthetic footage", width / 750, 0.64)):
        (length, _), _ = cv2.getTextSize(text, cv2.FONT_HERSHEY_DUPLEX, scale, 1)
        corner = (width - length) // 2, round(level * height)
        cv2.putText(card, text, corner, cv2.FONT_HERSHEY_DUPLEX, scale, (225, 238, 245), 1, cv2.LINE_AA)
    return card.astype(np.float32)


def _blend_color(canvas: np.ndarray, opacity: np.ndarray, color: ArrayLike) -> None:
    """Alpha-blend a color, or a H×W×3 image, onto an RGB or premultiplied RGBA canvas."""
    indices = np.nonzero(opacity > 0)
    alpha = opacity[indices][:, None]
    values = np.broadcast_to(color, (*opacity.shape, 3))[indices].clip(0, 255)
    values = np.pad(values, ((0, 0), (0, canvas.shape[2] - 3)), constant_values=1)
    canvas[indices] = (1 - alpha) * canvas[indices] + alpha * values


def _rasterize_rounded_polygon(outline: list[tuple[int, int]], size: tuple[int, int]) -> np.ndarray:
    """Return the H×W opacity of a polygon with rounded corners (Chaikin's algorithm)."""
    points = np.array(outline, float)
    for _ in range(4):
        step = np.roll(points, -1, axis=0) - points
        points = np.stack([points + step / 4, points + 3 * step / 4], axis=1).reshape(-1, 2)
    canvas = np.zeros(size[::-1], np.uint8)
    cv2.fillPoly(canvas, [np.rint(points * 16).astype(np.int32)], 255, cv2.LINE_AA, shift=4)
    return canvas / np.float32(255)


def _generate_noise(rng: np.random.Generator, size: tuple[int, int], cell: float) -> np.ndarray:
    """Return H×W fractal noise of about unit variance, whose largest features are `cell` pixels wide."""
    total = np.zeros(size[::-1], np.float32)
    for octave in (1, 2, 4):
        shape = round(size[1] * octave / cell) + 2, round(size[0] * octave / cell) + 2
        total += cv2.resize(rng.standard_normal(shape, np.float32), size, interpolation=cv2.INTER_CUBIC) / octave
    return total


def _make_coordinate_grid(size: tuple[int, int]) -> np.ndarray:
    """Return each pixel's y and x, 2×H×W float32."""
    return np.indices(size[::-1], np.float32)


def _apply_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigma)
