"""One drafter thread's copy of the model, and the gradients that it has summed so far.

Given the context's keys and values, blocks do not depend on each other. So each chunk of blocks
goes forward and backward before the next starts: memory follows the chunk, and nothing is redone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._model.config import DrafterConfig
from .._model.drafter import Drafter
from .._model.layers import KeysValues
from .._model.loss import Scorer, dpace_weights
from .._model.products import Projection
from .._runtime.streams import Mark, Pacer, SideStream, Span
from .compiled import StepFunctions
from .packing import Chunk, Pack
from .shapes import Shapes


class HiddenStates(NamedTuple):
    """One sample's, in host memory. Each matrix comes in pieces of whole rows."""

    taps: Sequence[Tensor]  # [S, taps * hidden]
    final: Sequence[Tensor] = ()  # [S, hidden], for soft labels


class Replica:
    def __init__(
        self,
        config: DrafterConfig,
        weights: dict[str, Tensor],
        scorer: Scorer,
        functions: StepFunctions,
        shapes: Shapes,
        fp8_layers: bool = False,
    ) -> None:
        self.scorer, self._functions, self._shapes = scorer, functions, shapes
        self.device, dtype = scorer.ends.head.device, scorer.ends.head.dtype
        self._uploads, self._pacer = SideStream(self.device), Pacer(self.device, lead=6)
        own = {name: weight.to(self.device, dtype, copy=True) for name, weight in weights.items()}
        self._drafter = Drafter.with_weights(config, own)
        self.weights = dict(self._drafter.named_parameters())
        self._names = {weight: name for name, weight in self.weights.items()}
        # Sums, not means: they are divided once, by the whole step's weight.
        self.gradients = {
            name: torch.zeros_like(weight, dtype=torch.float32)
            for name, weight in self.weights.items()
        }
        self.loss = torch.zeros((), dtype=torch.float64, device=self.device)
        self.loss_weight = 0.0
        self.dpace_weight = torch.zeros_like(self.loss)  # in its place: only the device knows it
        # Where each gradient was last written, in that order.
        self.written = dict.fromkeys(self.weights, Mark(self.device))
        # New weights that are still on their way from another replica.
        self.arrivals: dict[str, Mark] = {}
        for name, module in self._drafter.named_modules():
            if isinstance(module, Projection):
                module.in_fp8 = fp8_layers and ".mlp." in name
                if not functions.cuda_graphs:  # which cannot change their inputs
                    module.sum_gradient_into(self.gradients[f"{name}.weight"])

    def accumulate(self, pack: Pack, states: Sequence[HiddenStates]) -> Span:
        """Add the pack's loss and gradients. `states` are its documents'."""
        upload, drafter = self._uploads.upload, self._drafter
        taps = upload([piece for each in states for piece in each.taps], len(pack.positions))
        finals = [piece for each in states for piece in each.final]
        final = upload(finals) if finals else None
        positions = upload([pack.positions])
        chunks = [chunk.map(lambda field: upload([field])) for chunk in pack.chunks]
        self._uploads.join()

        start = Mark(self.device)
        rows = self._shapes.context_rows[0] if self._shapes.fixed else len(taps)
        self._await_weights(drafter.context_modules)
        context = self._functions.context(drafter, taps, positions, rows)
        totals = [
            [torch.zeros_like(part, dtype=torch.float32) for part in pair] for pair in context
        ]
        for chunk in chunks:
            self._add_chunk(chunk, context, totals, final, uses_dpace=pack.loss_weight is None)
        self._backward(
            [part for pair in context for part in pair],
            [part.to(taps.dtype) for pair in totals for part in pair],
            [],
            drafter.context_modules,
        )
        self.loss_weight += pack.loss_weight or 0.0
        return Span(start, Mark(self.device))

    def _add_chunk(
        self,
        chunk: Chunk,
        context: list[KeysValues],
        totals: list[list[Tensor]],
        final: Tensor | None,
        uses_dpace: bool,
    ) -> None:
        """Add the gradient by the context's keys and values to `totals`."""
        drafter = self._drafter
        if self._functions.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        slots, rotation = drafter.masked_blocks(chunk.blocks, self.scorer.ends.embedding)
        masks = drafter.layer_masks(chunk.blocks, context[0][0].shape[1], tiled=slots.is_cuda)
        passes = []
        for layer, keys_values, mask, total in zip(
            drafter.layers, context, masks, totals, strict=True
        ):
            self._pacer.before_piece()
            self._await_weights([layer])
            inputs = [tensor.detach().requires_grad_() for tensor in (slots, *keys_values)]
            slots = self._functions.layer(layer, inputs[0], rotation, tuple(inputs[1:]), mask)
            passes.append((layer, inputs, slots, total))

        gradient = self._score(slots, chunk, final, uses_dpace)
        # Layer by layer, so that finished gradients can leave for other devices. `passes` stays
        # whole: a replay frees outputs later than a recording, and CUDA graphs would record anew.
        for layer, inputs, slots, total in reversed(passes):
            self._pacer.before_piece()
            gradient, *by_context = self._backward([slots], [gradient], inputs, [layer])
            torch._foreach_add_(total, by_context)

    def _score(self, slots: Tensor, chunk: Chunk, final: Tensor | None, uses_dpace: bool) -> Tensor:
        """Add the chunk's loss, and return its gradient by the last layer's output."""
        self._await_weights([self._drafter.norm])
        scored = slots.detach().index_select(0, chunk.rows).requires_grad_()
        hidden = self._drafter.norm(scored)
        labels = chunk.labels if final is None else final.index_select(0, chunk.labels)
        weights = chunk.weights
        losses, gradient = self.scorer(hidden, labels, weights)
        if uses_dpace:  # its weights count as constants, so they can scale a finished gradient
            weights = self._dpace_weights(chunk, losses)
            gradient *= weights[:, None]
            self.dpace_weight += weights.sum()
        self.loss += losses @ weights
        (gradient,) = self._backward([hidden], [gradient], [scored], [self._drafter.norm])
        return torch.zeros_like(slots).index_copy_(0, chunk.rows, gradient)

    def _dpace_weights(self, chunk: Chunk, losses: Tensor) -> Tensor:
        """A chunk holds whole blocks, so no other chunk or thread has a say in its weights."""
        by_block = losses.new_zeros(2, len(chunk.blocks.anchors), self._drafter.config.block_size)
        by_block.view(2, -1).index_copy_(1, chunk.rows, torch.stack([losses, chunk.weights]))
        return dpace_weights(*by_block).flatten().index_select(0, chunk.rows)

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

    def _await_weights(self, modules: list[nn.Module]) -> None:
        for module in modules if self.arrivals else ():
            for weight in module.parameters():
                if arrival := self.arrivals.pop(self._names[weight], None):
                    arrival.hold(self.device)

    def _note_written(self, names: list[str]) -> None:
        for name in names:
            del self.written[name]
        self.written.update(dict.fromkeys(names, Mark(self.device)))

    def reset(self) -> None:
        torch._foreach_zero_([self.loss, self.dpace_weight, *self.gradients.values()])
        self._note_written(list(self.written))
        self.loss_weight = 0.0
