"""Besides scalars, a sink gets `Media` objects, which carry every other kind of content."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import as_x_values
from asynclog.core.pickling import pickled_with

# The names of the logger's own notices.
GPU_HANG, GPU_RECOVERED = "asynclog/gpu_hang", "asynclog/gpu_recovered"


@dataclass(frozen=True, eq=False)
class Histogram:
    """The finite elements of a tensor, counted into bins: n counts between n + 1 edges."""

    edges: NDArray[np.float64]
    counts: NDArray[np.int64]
    min: float
    max: float
    sum: float
    sum_squares: float
    finite: int  # how many elements were neither NaN nor infinite


@dataclass(frozen=True, eq=False)
class Image:
    pixels: NDArray[np.uint8]  # height, width, and 1, 3 or 4 channels

    def pillow(self) -> Any:
        from PIL import Image  # after wandb 0.19's lazy import, `PIL.Image` is no attribute

        grey = self.pixels.shape[2] == 1
        return Image.fromarray(self.pixels[:, :, 0] if grey else self.pixels)

    def png(self) -> bytes:
        encoded = io.BytesIO()
        self.pillow().save(encoded, "PNG")
        return encoded.getvalue()


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Config:
    values: dict[str, Any]  # nested, and only of what JSON can hold

    def flat(self, separator: str = "/") -> dict[str, Any]:
        """The values with nested keys joined by the separator."""
        flat = {}
        for key, value in self.values.items():
            if isinstance(value, dict) and value:
                inner = Config(value).flat(separator)
                flat.update({f"{key}{separator}{name}": v for name, v in inner.items()})
            else:
                flat[key] = value
        return flat


@pickled_with(is_automatic="is_automatic")
@dataclass(frozen=True)
class Media:
    """`content` is one of the classes above, or an object meant for one sink (`wandb.Table`).

    A sink skips content that it cannot show.
    """

    name: str
    step: int
    time: float
    content: object
    nbytes: int  # roughly; counts towards the sink's backlog
    total: float | None = None  # as a batch's `totals` and `axis`
    axis: str | None = None
    is_automatic: bool = False  # the user did not log it, so a sink skips it without a warning

    @property
    def x_value(self) -> int:
        """The step or, with an axis, the total as a whole number."""
        return self.step if self.total is None else int(as_x_values(self.total))


def is_wandb_object(value: object) -> bool:
    """Tell whether it is a wandb object or a list of them, which `run.log` takes as it is."""
    items = value if isinstance(value, list) or type(value) is tuple else [value]
    return bool(items) and all(map(_is_from_wandb, items))


def _is_from_wandb(value: object) -> bool:
    return any(cls.__module__.startswith("wandb.") for cls in type(value).__mro__)


def is_notice(media: Media) -> bool:
    """Tell whether it is the logger's own live text about the device. A replayed one is not."""
    return media.is_automatic and media.name in (GPU_HANG, GPU_RECOVERED)
