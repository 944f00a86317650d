"""Pictures from a trained generator: one for each seed, a grid of mixed styles, or a walk."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from onward import OnwardError, Picture
from onward.generative.pixels import decode
from onward.recipes.stylegan.config import Sample
from onward.recipes.stylegan.generator import Generator, count_at

_CROSSED, _MOST_CROSSED = 5, 16


def draw(generator: Generator, seeds: Tensor, labels: Tensor, psi: float = 1, first: int = 0) -> Tensor:
    return decode(generator(generator.truncated(generator.mapped(generator.latents(seeds), labels), psi, first)))


def pictures(
    generator: Generator, sample: Sample, classes: Sequence[str], at_a_time: int
) -> Iterator[tuple[str, Picture]]:
    device, truncation = generator.w_avg.device, {"psi": sample.truncation, "first": sample.truncated_styles}
    if sample.kind == "single":
        yield from sample.pictures(partial(draw, generator, **truncation), classes, device, at_a_time)  # type: ignore[arg-type]
        return
    seeds, labels = (column if sample.seeds else column[:_CROSSED] for column in sample.wanted(classes, device))
    if not 2 <= len(seeds) <= _MOST_CROSSED:
        raise OnwardError(
            f"sample.kind={sample.kind} takes 2 to {_MOST_CROSSED} seeds times classes, as in sample.seeds=1,2,3."
        )
    if sample.kind == "mixing" and sample.cut >= count_at(generator.side):
        raise OnwardError(f"sample.cut: the generator has {count_at(generator.side)} styles. Cut before the last.")

    def rendered(ws: Tensor) -> Tensor:
        return torch.cat([decode(generator(part)).cpu() for part in ws.split(at_a_time)])

    ws = generator.truncated(generator.mapped(generator.latents(seeds), labels), **truncation)  # type: ignore[arg-type]
    if sample.kind == "mixing":
        plain = rendered(ws)
        rows = [torch.zeros_like(plain[:1]), plain]
        for own, image in zip(ws, plain, strict=True):
            rows += [
                image[None],
                rendered(torch.cat([own[: sample.cut].expand(len(ws), -1, -1), ws[:, sample.cut :]], 1)),
            ]
        yield "mixing", Picture(torch.cat(rows), len(ws) + 1)
        return
    shares = torch.arange(sample.frames, device=device)[:, None, None] / sample.frames
    shown = []
    for leg, (start, end) in enumerate(zip(ws, ws.roll(-1, 0), strict=True)):
        for place, image in enumerate(rendered(torch.lerp(start, end, shares))):
            yield f"frame{leg * sample.frames + place:06d}-of-{len(ws) * sample.frames}", Picture(image)
            shown += [image.clone()] * (place % -(-sample.frames // 16) == 0)
    yield "interpolation", Picture(torch.stack(shown), len(shown) // len(ws))
