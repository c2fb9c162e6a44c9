"""What a rank brings to a `clip_grad_norm_` of DTensors."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from gradcoord import _arrays, _native
from gradcoord.torch._clip.scaling import Request, copy_to_cpu, is_readable, readable, refuse_freed
from gradcoord.torch._clip.surveys import Survey
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor
from gradcoord.torch._placements import is_unsettled


class Gradients:
    """This rank's gradients in one call, and the buffers through which the kernels read them."""

    def __init__(
        self, listed: list[Tensor], survey: Survey, request: Request, may_write: bool
    ) -> None:
        self._survey = survey
        self._counted = survey.counted(listed)
        self.description = survey.description
        self.limit = request.limit
        self.wholes = [grad for each in self._counted if (grad := each.grad) is not None]
        self._names = survey.names
        if len(self.wholes) < len(self._counted):
            self._names = [name for name, p in self.parameters.items() if p.grad is not None]
        self.distributed = any(map(is_dtensor, self.wholes))
        self.unsettled: list[str] = []
        self.buffers: dict[str, Tensor] = {}
        # In place of the buffers, if the kernels take all gradients as they are.
        self.bound: _native.Gradients | None = None
        self.write = may_write and request.lets_kernels_write(())
        if not self._bind(request):
            self._look_at_each()
            self.write &= request.lets_kernels_write(self.dtypes)
            if self.exact and not self.unsettled:
                self.read(self.local)
        self.device = local_tensor((self.locals or self._counted)[0]).device

    @functools.cached_property
    def parameters(self) -> dict[str, Tensor]:
        return dict(zip(self._survey.names, self._counted, strict=True))

    @functools.cached_property
    def local(self) -> dict[str, Tensor]:
        return dict(zip(self._names, self.locals, strict=True))

    def _bind(self, request: Request) -> bool:
        """The usual case, in a fraction of the time."""
        is_complete = self._names is self._survey.names
        holders = self._counted if is_complete else [self.parameters[n] for n in self._names]
        local = self._survey.settled_locals(holders, self.wholes)
        bound = _native.torch_gradients(self._names, local, self.write) if local else None
        # Copies are compared by their bits, which a negated view does not show.
        if not local or bound is None or bound.overlap() or any(map(Tensor.is_neg, local)):
            return False
        samples = [local[place] for place in bound.samples()]
        self.dtypes = {each.dtype for each in samples}
        if request.may_refuse_finite(self.dtypes) or not all(map(is_readable, samples)):
            return False
        self.locals, self.bound, self.exact = local, bound, True
        return True

    def _look_at_each(self) -> None:
        self.unsettled = [name for name in self._names if is_unsettled(name, self.parameters[name])]
        self.locals = list(map(local_tensor, self.wholes))
        if not _arrays.all_fit(self.locals):
            for name, local in self.local.items():
                refuse_freed(name, local)
        self.dtypes = {each.dtype for each in self.locals or self._counted}
        self.exact = all(map(is_readable, self.locals))  # The kernels can read them all.

    def read(self, names: Iterable[str]) -> None:
        """Makes the buffers of these gradients, in place of any others."""
        self.buffers, self.bound = {}, None
        addresses = set()
        for name in names:
            local = self.local[name]
            dense = local if local.layout is torch.strided else local.to_dense()
            values = dense if self.exact or is_readable(dense) else copy_to_cpu(dense)
            # Copies are compared by position in memory, so all ranks need one order.
            buffer = readable(values).contiguous()
            address = buffer.data_ptr()
            if address in addresses and buffer.numel() > 0:  # Two parameters share a gradient.
                buffer = buffer.clone()
            addresses.add(address)
            self.write &= buffer is local or (
                dense is local and buffer.data_ptr() == local.data_ptr()
            )
            self.buffers[name] = buffer

    def placements(self, name: str) -> str:
        gradient = self.parameters[name].grad
        return str(gradient.placements) if is_dtensor(gradient) else "missing"
