"""Finds PyTorch's quickest way to do a piece of work, and compares ours with it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.sheet import TORCH_DEVICE, Measurement, Sheet, fastest

ON_CUDA = TORCH_DEVICE.type == "cuda"
_STEPS_IN_A_CALL = 20 if ON_CUDA else 1
# A first call also sets up kernels and memory, so it is given ample room.
_HOPELESS_FACTOR, _SETTING_UP_SECONDS = 5, 0.5


class Variant(NamedTuple):
    """One way to run PyTorch."""

    dtype: str
    channels_last: bool
    compiled: bool = False

    @property
    def side(self) -> str:
        """Its name on the sheet."""
        words = {"channels last": self.channels_last, "compiled": self.compiled}
        return ", ".join([f"PyTorch {self.dtype}", *filter(words.get, words)])

    def autocast(self) -> torch.autocast:
        """The context in which products take its type."""
        enabled = self.dtype == "bfloat16"
        return torch.autocast(TORCH_DEVICE.type, torch.bfloat16, enabled, cache_enabled=False)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, compiled if this variant is."""
        if not self.compiled:
            return function
        torch.compiler.reset()  # After a few compilations of one function, it would stay eager.
        return torch.compile(function, dynamic=False)

    def adam(self, module: torch.nn.Module) -> torch.optim.Adam:
        """Fused, and fit for a CUDA graph where one will be recorded."""
        graphed = self.compiled and ON_CUDA
        return torch.optim.Adam(module.parameters(), fused=True, capturable=graphed)


class Tuned(NamedTuple):
    """PyTorch's best times."""

    float32: Measurement
    bfloat16: Measurement | None
    """None where it was dropped as hopeless."""
    eager: Measurement

    @property
    def best(self) -> Measurement:
        """Of every variant."""
        return fastest([self.float32, self.bfloat16 or self.float32])

    def compare(self, sheet: Sheet, ours: Measurement, difference: str = "") -> None:
        """Adds our ratio to the best of each type, and on a GPU to the best eager code."""
        others = filter(None, [self.float32, self.bfloat16, self.eager if ON_CUDA else None])
        for other in {other.side: other for other in others}.values():
            other_type = ("bfloat16" in other.side) != ("bfloat16" in ours.side)
            notes = [difference, "one side multiplies in bfloat16" if other_type else ""]
            sheet.compare(other, ours, "; ".join(filter(None, notes)))


def tune(
    sheet: Sheet,
    work: str,
    prepare: Callable[[Variant], Callable[[], Any]],
    *,
    units: int = 1,
    flops: float | None = None,
    layouts: tuple[bool, ...] = (True, False),
    is_step: bool = False,
) -> Tuned:
    """Tries both types and layouts eagerly, then compiles the best.

    `prepare` gives the call that does `units` of the work. On a GPU, a compiled training step is
    also replayed as a CUDA graph.
    """
    repeats = _STEPS_IN_A_CALL if is_step else 1

    def measure(side: str, call: Callable[[], Any], patience: float = math.inf) -> Measurement:
        def repeated() -> list[Any]:
            return [call() for _ in range(repeats)]

        return sheet.measure(work, side, repeated, units * repeats, flops, patience)

    results: dict[Variant, Measurement] = {}
    patience = math.inf
    for dtype in ("float32", "bfloat16"):
        for variant in (Variant(dtype, layout) for layout in layouts):
            result = measure(variant.side, prepare(variant), patience)
            if result.dropped:
                break
            results[variant] = result
            if not ON_CUDA:  # A GPU's first call is a search for kernels, and says nothing.
                limit = _HOPELESS_FACTOR * units * result.seconds + _SETTING_UP_SECONDS
                patience = min(patience, limit)

    eager = fastest(list(results.values()))
    for variant in _worth_compiling(results, layouts) if sheet.compiles_torch else []:
        call = prepare(variant)
        results[variant] = measure(variant.side, call)
        if is_step and ON_CUDA:
            graphed = measure(f"{variant.side}, CUDA graph", _as_cuda_graph(call))
            results[variant] = fastest([results[variant], graphed])
    float32, bfloat16 = (
        [result for variant, result in results.items() if variant.dtype == dtype]
        for dtype in ("float32", "bfloat16")
    )
    return Tuned(fastest(float32), fastest(bfloat16) if bfloat16 else None, eager)


def _worth_compiling(eager: dict[Variant, Measurement], layouts: tuple[bool, ...]) -> list[Variant]:
    """On a CPU, each type's best layout. On a GPU, what gains most once launches cost nothing."""
    if ON_CUDA:
        return [Variant("bfloat16", layouts[0], compiled=True)]
    slowest_first = sorted(eager, key=lambda variant: -eager[variant].seconds)
    best_of_type = {variant.dtype: variant for variant in slowest_first}
    return [variant._replace(compiled=True) for variant in best_of_type.values()]


def _as_cuda_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """Records `call` on first use and replays it afterwards, which removes the launch overhead."""
    graphs: list[torch.cuda.CUDAGraph] = []

    def replay() -> None:
        if not graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    call()
            torch.cuda.synchronize()
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[0]):
                call()
        graphs[0].replay()

    return replay
