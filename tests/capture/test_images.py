"""Images as people hold them, and the pixels that reach a sink."""

import math

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure

from asynclog import AsyncLogWarning
from asynclog.capture import media


@pytest.fixture
def shown(logger, content):
    def show(value, **options):
        logger.image("sample", value, **options)
        return content("sample").pixels

    return show


@pytest.mark.parametrize("chunk", [2, 40, 1000])
def test_layouts_and_ranges(device, shown, chunk, monkeypatch):
    monkeypatch.setattr(media, "_CHUNK", chunk)
    pixels = torch.arange(90, dtype=torch.uint8, device=device).view(5, 6, 3)
    for value, options in [
        (pixels, {}),
        (pixels.permute(2, 0, 1) / 255, {}),
        (pixels[None].long(), {}),
        (pixels.permute(1, 0, 2), {"layout": "WHC"}),
        (pixels / 127.5 - 1, {"value_range": (-1, 1)}),
        (pixels / 127.5 - 1, {}),
        (pixels.cpu().numpy()[::-1].copy()[::-1], {}),
        (pixels.tolist(), {}),
        ([pixels], {"layout": "HWC"}),
        ([pixels], {"layout": "NHWC"}),
        (list(pixels.permute(2, 0, 1).cpu().numpy()), {"layout": "CHW"}),
    ]:
        assert shown(value, **options).tolist() == pixels.tolist()


def test_a_batch_is_a_grid_and_values_are_clipped(device, logger, content):
    batch = torch.tensor([2.0, -1, math.nan, *[0.2] * 6], device=device).view(9, 1, 1, 1)
    with pytest.warns(AsyncLogWarning, match="'samples' contains nan"):
        logger.image("samples", batch, value_range=(0, 1))
        batch.zero_()
        grid = content("samples").pixels[:, :, 0].tolist()
    assert grid == [[255, 0, 0, 51, 51, 51, 51, 51], [51, 0, 0, 0, 0, 0, 0, 0]]


def test_bytes_are_taken_as_they_are_at_the_call(device, logger, content):
    pixels = torch.full((2, 2), 7, dtype=torch.uint8, device=device)
    logger.image("sample", pixels)
    pixels.zero_()
    assert (content("sample").pixels == 7).all()


def test_a_little_overshoot_changes_no_range(device, shown):
    assert shown(torch.tensor([[-0.05, 0.2, 1.05]], device=device)).ravel().tolist() == [0, 51, 255]
    assert shown(torch.tensor([[-1.1, -0.6, 1.1]], device=device)).ravel().tolist() == [0, 51, 255]


@pytest.mark.parametrize("values", [[0.0, 200.0], [-2.0, 0.0], [0, 4000]], ids=str)
def test_much_clipping_warns_once(device, shown, values):
    with pytest.warns(AsyncLogWarning, match="50% of the image 'sample'.*value_range") as caught:
        for _ in range(2):
            shown(torch.tensor([values], device=device))
    assert len(caught) == 1


def test_choosing_the_range_reads_nothing_from_the_device(fake_device, logger, monkeypatch):
    with monkeypatch.context() as patch:
        for method in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, method, None)
        logger.image("samples", [torch.rand(3, 4, 4) * 2 - 1] * 2)
    fake_device.resume()


def test_a_list_is_a_batch_with_one_range(device, shown):
    images = [torch.full((1, 1), x, dtype=torch.bfloat16, device=device) for x in (-1, 0.5, 1)]
    assert shown(images).tolist() == [[[0], [191], [255]]]


def test_a_list_of_unlike_images(device, shown):
    grey, glass = np.full((2, 1), 9, np.uint8), PIL.Image.new("RGBA", (1, 1), (1, 2, 3, 4))
    assert shown([grey, glass, torch.ones(3, 1, 1, device=device)]).tolist() == [
        [[9, 9, 9, 255], [1, 2, 3, 4], [255, 255, 255, 255]],
        [[9, 9, 9, 255], [0, 0, 0, 0], [0, 0, 0, 0]],
    ]


@pytest.mark.parametrize("mode", PIL.Image.MODES)
def test_pil_in_every_mode(shown, mode):
    colour = (255, 255, 255) if mode == "1" else (204, 102, 51)
    picture = PIL.Image.new("RGB", (4, 3), colour)  # a shape that could be read as channels first
    if PIL.Image.getmodebase(mode) == "L":
        colour = picture.convert("L").getpixel((0, 0))
    if mode.startswith("I;16"):
        picture = PIL.Image.frombytes(mode, (4, 3), bytes([colour]) * 24)
    else:
        picture = picture.convert({"La": "LA", "RGBa": "RGBA", "PA": "P"}.get(mode, mode))
    pixels = shown(picture.convert(mode) if picture.mode != mode else picture).astype(int)
    assert pixels.shape[:2] == (3, 4)
    assert np.abs(pixels[:, :, :3] - colour).max() <= 3
    assert (pixels[:, :, 3:] == 255).all()


def test_pil_with_a_transparent_colour_or_fractions(shown):
    palette = PIL.Image.new("P", (1, 1), (10, 20, 30))
    palette.info["transparency"] = 0
    assert shown(palette).tolist() == [[[10, 20, 30, 0]]]
    assert shown(PIL.Image.new("F", (1, 1), 0.2)).tolist() == [[[51]]]


def test_a_figure_as_it_is_at_the_call(logger, content):
    figure = Figure(figsize=(2, 1), dpi=10, facecolor="red")
    logger.image("plot", figure)
    logger.log({"beside": figure, "loss": 1})
    axes = figure.subfigures(1, 1, facecolor="red").add_subplot()
    axes.axis("off")
    logger.image("axes", axes)
    figure.set_facecolor("blue")
    for name in ("plot", "beside", "axes"):
        assert content(name).pixels.tolist() == [[[255, 0, 0, 255]] * 20] * 10
