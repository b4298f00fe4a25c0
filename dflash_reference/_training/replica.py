"""One drafter thread's copy of the model, and the gradients that it has summed so far.

Given the context's keys and values, blocks do not depend on each other. So each chunk of blocks
goes forward and backward before the next starts: memory follows the chunk, and nothing is redone.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._concurrency.compiling import compile_copy
from .._concurrency.streams import Event, LaunchThrottle, SideStream, Span
from .._drafters.architectures import build_drafter
from .._drafters.backbone import Drafter
from .._drafters.config import DrafterConfig
from .._drafters.cross_entropy import LinearCrossEntropy, SoftmaxTerms, softmax_terms
from .._drafters.layers import KeysValues, Layer, attend
from .._drafters.linear import Linear
from .._drafters.objective import Chunk, Objective
from .._drafters.overlap import OverlapTerms, overlap_terms
from .._drafters.rope import Rotation
from .._target.model import HiddenStates
from .packing import Pack, ShapeBuckets


@dataclass(kw_only=True)
class StepFunctions:
    """A step's functions, compiled or not. All drafter threads share them, with no lock."""

    compiled: bool
    on_gpu: bool
    checkpointing: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        self.context: Callable[..., list[KeysValues]] = _padded_context
        self.layer: Callable[..., Tensor] = _checkpointed if self.checkpointing else _run_layer
        self.softmax: SoftmaxTerms = softmax_terms
        self.overlap: OverlapTerms = overlap_terms
        if self.compiled:
            if not self.cuda_graphs:  # in a graph, its few kernels are not worth a compile
                self.context = compile_copy(self.context)
            self.layer = compile_copy(self.layer)
            # An online softmax takes two exponentials for each logit, and is then bound by those.
            softmax = compile_copy(softmax_terms, options={"online_softmax": False})
            self.softmax = functools.partial(_any_rows, softmax)
            overlap = compile_copy(overlap_terms, options={"online_softmax": False})
            self.overlap = functools.partial(_any_rows, overlap)
        elif self.on_gpu:  # uncompiled flex_attention builds all the scores
            self.layer = functools.partial(self.layer, attend=compile_copy(attend))


def _padded_context(
    drafter: Drafter, taps: Tensor, positions: Tensor, rows: int
) -> list[KeysValues]:
    """Pad the context's keys and values to `rows`: attention skips empty tiles at little cost."""
    padding = (0, 0, 0, rows - taps.shape[0])
    return [
        (F.pad(keys, padding).contiguous(), F.pad(values, padding).contiguous())
        for keys, values in drafter.context(taps, positions)
    ]


def _run_layer(layer: Layer, *args: Any, **kwargs: Any) -> Tensor:
    return layer.forward(*args, **kwargs)


def _checkpointed(*args: Any, **kwargs: Any) -> Any:
    # The layers draw no random numbers, so there is no state to restore.
    return checkpoint(_run_layer, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


def _any_rows(terms: Callable[..., Any], *arguments: Any) -> Any:
    for argument in arguments:
        if isinstance(argument, Tensor):
            torch._dynamo.mark_dynamic(argument, 0)
    return terms(*arguments)


class Replica:
    def __init__(
        self,
        config: DrafterConfig,
        weights: dict[str, Tensor],
        objective: Objective,
        cross_entropy: LinearCrossEntropy,
        functions: StepFunctions,
        buckets: ShapeBuckets,
        fp8_layers: bool = False,
    ) -> None:
        self.cross_entropy, self._functions, self._buckets = cross_entropy, functions, buckets
        self._objective = objective
        self.device, dtype = cross_entropy.frozen.head.device, cross_entropy.frozen.head.dtype
        self._uploads, self._throttle = SideStream(self.device), LaunchThrottle(self.device, lead=6)
        own = {name: weight.to(self.device, dtype, copy=True) for name, weight in weights.items()}
        self._drafter = build_drafter(config, own)
        self.weights = dict(self._drafter.named_parameters())
        self._names = {weight: name for name, weight in self.weights.items()}
        # Sums, not means: they are divided once, by the whole step's weight.
        self.gradients = {
            name: torch.zeros_like(weight, dtype=torch.float32)
            for name, weight in self.weights.items()
        }
        self.loss = torch.zeros((), dtype=torch.float64, device=self.device)
        self.loss_weight = torch.zeros_like(self.loss)
        # Where each gradient was last written, in that order.
        self.written = dict.fromkeys(self.weights, Event(self.device))
        # New weights that are still on their way from another replica.
        self.arrivals: dict[str, Event] = {}
        for name, module in self._drafter.named_modules():
            if isinstance(module, Linear):
                module.in_fp8 = fp8_layers and ".mlp." in name
                module.sum_gradient_into(self.gradients[f"{name}.weight"])

    @property
    def last_written(self) -> Event:
        return next(reversed(self.written.values()))

    def accumulate(self, pack: Pack, states: Sequence[HiddenStates]) -> Span:
        """Add the pack's loss and gradients. `states` are its documents'."""
        upload, rows = self._uploads.upload, len(pack.positions)
        taps = upload([piece for each in states for piece in each.taps], rows)
        finals = [piece for each in states for piece in each.final]
        final = upload(finals, rows) if finals else None
        return self._run(pack, taps, final)

    def _run(self, pack: Pack, taps: Tensor, final: Tensor | None) -> Span:
        positions = self._uploads.upload([pack.positions])
        chunks = [chunk.map(lambda field: self._uploads.upload([field])) for chunk in pack.chunks]
        self._uploads.join()
        start = Event(self.device)
        context = self._context_forward(taps, positions)
        totals = [torch.zeros_like(part, dtype=torch.float32) for part in context]
        for chunk in chunks:
            self._add_chunk(chunk, context, totals, final)
        self._context_backward(context, totals)
        return Span(start, Event(self.device))

    def _context_forward(self, taps: Tensor, positions: Tensor) -> list[Tensor]:
        """Return the context's keys and values, layer after layer."""
        rows = self._buckets.context_rows[0] if self._buckets.static else len(taps)
        self._before_running(self._drafter.context_modules)
        return list(itertools.chain(*self._functions.context(self._drafter, taps, positions, rows)))

    def _context_backward(self, context: list[Tensor], totals: list[Tensor]) -> None:
        gradients = [total.to(context[0].dtype) for total in totals]
        self._backward(context, gradients, [], self._drafter.context_modules)

    def _add_chunk(
        self, chunk: Chunk, context: list[Tensor], totals: list[Tensor], final: Tensor | None
    ) -> None:
        """Run a chunk forward and backward. `totals` sum the gradients of `context`."""
        drafter = self._drafter
        length, passes, scored = context[0].shape[1], [], []
        masks = drafter.layer_masks(chunk.blocks, length, tiled=self.device.type == "cuda")

        def run_layer(index: int, layer: Any, slots: Tensor, rotation: Rotation) -> Tensor:
            self._before_running([layer])
            own = slice(2 * index, 2 * index + 2)
            inputs = [tensor.detach().requires_grad_() for tensor in (slots, *context[own])]
            keys_values = tuple(inputs[1:])
            slots = self._functions.layer(layer, inputs[0], rotation, keys_values, masks[index])
            passes.append((layer, inputs, slots, totals[own]))
            return slots

        def select_scored(slots: Tensor) -> Tensor:
            self._before_running(drafter.output_modules)
            scored.append(slots.detach().index_select(0, chunk.rows).requires_grad_())
            return scored[0]

        embedding = self.cross_entropy.frozen.embedding
        hidden = drafter.fill_blocks(chunk.blocks, embedding, run_layer, select_scored)
        loss = self._objective.loss(drafter, hidden, chunk, final, self.cross_entropy)
        self.loss += loss.total
        self.loss_weight += loss.weight
        (gradient,) = self._backward(loss.outputs, loss.gradients, scored, drafter.output_modules)
        # Added, since padding repeats row 0, which may be scored.
        gradient = torch.zeros_like(passes[-1][2]).index_add_(0, chunk.rows, gradient)
        del hidden, loss, scored[0]  # before the layers' backward, where memory peaks
        while passes:  # layer by layer, so that finished gradients can leave for other devices
            layer, inputs, slots, total = passes.pop()
            self._before_running([])
            gradient, *by_context = self._backward([slots], [gradient], inputs, [layer])
            torch._foreach_add_(total, by_context)

    def _backward(
        self,
        outputs: list[Tensor],
        gradients: list[Tensor],
        inputs: list[Tensor],
        modules: list[nn.Module],
    ) -> Sequence[Tensor]:
        """Add to the sums of these modules' weights, and return the gradients of `inputs`."""
        weights = [weight for module in modules for weight in module.parameters()]
        by_autograd = [weight for weight in weights if weight.requires_grad]
        results = torch.autograd.grad(outputs, inputs + by_autograd, gradients)
        sums = [self.gradients[self._names[weight]] for weight in by_autograd]
        torch._foreach_add_(sums, results[len(inputs) :])
        self._note_written([self._names[weight] for weight in weights])
        return results[: len(inputs)]

    def _before_running(self, modules: list[nn.Module]) -> None:
        """Stay only a little ahead of the device, and make it wait for these modules' weights."""
        self._throttle.wait()
        weights = (weight for module in modules if self.arrivals for weight in module.parameters())
        for arrival in {self.arrivals.pop(self._names[weight], None) for weight in weights}:
            if arrival:
                arrival.wait(self.device)

    def in_groups(self, names: list[str]) -> list[list[str]]:
        """Group weights that are needed at the same time: those of one layer."""
        return [list(group) for _, group in itertools.groupby(names, lambda n: n.split(".")[:2])]

    def _note_written(self, names: list[str]) -> None:
        for name in names:
            del self.written[name]
        self.written.update(dict.fromkeys(names, Event(self.device)))

    def note_all_written(self) -> Event:
        self.written = dict.fromkeys(self.written, Event(self.device))
        return self.last_written

    def zero_sums(self) -> None:
        torch._foreach_zero_([self.loss, self.loss_weight])
        torch._foreach_zero_(list(self.gradients.values()))  # mixed dtypes would go one by one
