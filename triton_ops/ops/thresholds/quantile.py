"""`quantile` and `nanquantile`."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from triton_ops.core.checks import FLOAT_DTYPES, as_number, check_dtype, check_tensor
from triton_ops.core.compat import carrying_tangents, is_watched
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.memory import keys_of
from triton_ops.core.op import Named, Options, one_of, rows, table
from triton_ops.core.out import check_writable, refuse_autograd, write_out
from triton_ops.core.plan import COPY_WARPS, Plan, Scratch, TorchCall, View, launch, with_pdl
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, make_rows, positions_grid, rows_of
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.base import Ranked, as_rows
from triton_ops.ops.thresholds.configs import LONG_ROW, Ranks, RanksConfig, choose_ranks_config
from triton_ops.ops.thresholds.kernels.quantile import interpolate_kernel
from triton_ops.ops.thresholds.kernels.ranks import QuantileMethod
from triton_ops.ops.thresholds.plan import RankBuffers, float64_bits, rank_steps

INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")
_HOST = torch.device("cpu")


def quantile(
    input: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """The `q`-th quantiles along `dim`, as `torch.quantile` gives them, for rows of any length and 16-bit floats too.

    A row that holds a NaN gives NaN.

    Args:
        input: A dense float tensor of any rank and strides.
        q: A number from 0 to 1, or a float tensor of them with at most one dimension, which becomes the result's first.
            A GPU cannot check a tensor's values without waiting, so there one that is out of range gives NaN.
        dim: The dimension to select along, or None for all elements.
        keepdim: Whether the result keeps `dim`, or with None every dimension, with size 1.
        interpolation: "linear", "lower", "higher", "nearest" or "midpoint", for a q that falls between two elements.
        out: A tensor to receive the result. It is resized if need be.
    """
    return _quantile(Quantile, input, q, dim, keepdim, interpolation, out)


def nanquantile(
    input: Tensor,
    q: float | Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: Tensor | None = None,
) -> Tensor:
    """The `quantile` of the elements that are no NaN, as `torch.nanquantile` gives it. A row of only NaNs gives NaN.

    Args:
        input: A dense float tensor of any rank and strides.
        q: A number from 0 to 1, or a float tensor of them with at most one dimension, which becomes the result's first.
        dim: The dimension to select along, or None for all elements.
        keepdim: Whether the result keeps `dim`, or with None every dimension, with size 1.
        interpolation: "linear", "lower", "higher", "nearest" or "midpoint", for a q that falls between two elements.
        out: A tensor to receive the result. It is resized if need be.
    """
    return _quantile(Nanquantile, input, q, dim, keepdim, interpolation, out)


def _quantile(
    op: type["Quantile"], input: Tensor, q: Any, dim: Any, keepdim: bool, interpolation: str, out: Any
) -> Tensor:
    lined_up, along = as_rows(op.name, input, dim, keepdim)
    if out is not None:
        _check_out(op.name, out, input, q)
    if not isinstance(q, Tensor):
        if not 0 <= (q := as_number(op.name, "q", q, "a Python number or a Tensor")) <= 1:
            raise RuntimeError(f"{op.name}: q must be from 0 to 1, but it is {q}")
        result = call(op, (lined_up, None), (float(q), along, interpolation))[0].squeeze(along)
    else:
        _check_qs(op.name, q)
        result = call(op, (lined_up, q.reshape(-1)), (0.0, along, interpolation))[0].movedim(along, 0)
        result = result if q.ndim else result.squeeze(0)
    if keepdim and input.ndim:
        result = result[(..., *[None] * input.ndim)] if dim is None else result.unsqueeze(along - input.ndim)
    return result if out is None else write_out(op.name, [result], [out])[0]


def _check_out(function: str, out: Tensor, input: Tensor, q: Any) -> None:
    check_tensor(function, "out", out)
    if out.dtype != input.dtype:
        raise RuntimeError(f"{function}: out must have dtype {input.dtype}, but it has {out.dtype}")
    check_writable(function, "out", out, input.device)
    refuse_autograd(function, (input, q, out))


def _check_qs(function: str, q: Tensor) -> None:
    check_tensor(function, "q", q)
    check_dtype(function, "q", q.dtype, FLOAT_DTYPES)
    if q.ndim > 1:
        raise RuntimeError(f"{function}: q must have at most one dimension, but it has shape {list(q.shape)}")
    if q.device.type == "cpu" and not is_watched() and keys_of([q]) and not ((q >= 0) & (q <= 1)).all():
        raise RuntimeError(f"{function}: q must be from 0 to 1, but it holds {q[~((q >= 0) & (q <= 1))].flatten()[0]}")


@register
class Quantile(Ranked):
    """The first result has an entry for each q along `dim`. The others are the elements that it lies at or between."""

    input: TensorSpec = rows()
    q: float
    dim: int = -1
    interpolation: str = one_of(*INTERPOLATIONS, error=RuntimeError)
    qs: TensorSpec | None = table(default=None, argument="q")

    name = "quantile"
    schema = "(Tensor input, float q, int dim, str interpolation, Tensor? qs=None) -> (Tensor, Tensor, Tensor)"
    dtypes, empty_error = FLOAT_DTYPES, RuntimeError
    result_names = ("result", "values", "indices")
    nans: ClassVar[str] = "win"

    @property
    def count(self) -> int:
        return self.qs.shape[0] if self.qs else 1

    @property
    def pair(self) -> bool:
        return self.interpolation in ("linear", "midpoint")

    def outputs(self) -> list[TensorSpec]:
        self.check_input()
        if not 0 <= self.q <= 1:
            raise RuntimeError(f"{self.name}: q must be from 0 to 1, but it is {self.q}")
        if self.qs:
            check_dtype(self.name, "q", self.qs.dtype, FLOAT_DTYPES)
            if len(self.qs.shape) != 1:
                raise RuntimeError(f"{self.name}: qs must have one dimension, but it has shape {list(self.qs.shape)}")
        elements = self.count * (1 + self.pair)
        return [self.found(self.count), self.found(elements), self.found(elements, torch.int64)]

    @property
    def method(self) -> QuantileMethod:
        return QuantileMethod(self.interpolation, reference.rounds_positions(self.input.dtype, self.n))

    def positions(
        self, qs: Tensor | None, device: torch.device, numbers: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the ranks among all elements or so many `numbers`, and the weights. Both broadcast to the result.

        As torch does, it takes a number in the dtype of the interpolation.
        """
        if qs is None:
            qs = torch.full([1], self.q, dtype=reference.wide_dtype(self.input.dtype), device=device)
        qs = reference.along(qs, self.dim, len(self.input.shape))
        n = self.n if numbers is None else numbers.clamp(min=1)
        return reference.positions(qs, n, self.method.in_float32, self.interpolation)

    def wanted(self, qs: Tensor | None, device: torch.device, numbers: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the `positions`, with both neighbours' ranks where a quantile is interpolated."""
        ranks, weights = self.positions(qs, device, numbers)
        following = ranks + (ranks < (self.n if numbers is None else numbers))
        return reference.paired(ranks, following, self.dim) if self.pair else ranks, weights

    def reference(self, input: Tensor, qs: Tensor | None) -> Sequence[Tensor]:
        numbers = reference.numbers_in(input, self.dim).contiguous() if self.nans == "skip" else None
        ranks, weights = self.wanted(qs, input.device, numbers)
        values, indices = reference.at_ranks(input, ranks, self.dim, nan_wins=numbers is None)
        results = reference.interpolated(values, weights, self.dim, self.pair), values, indices
        return results if numbers is None else (*results, numbers)

    def takes_config(self) -> bool:
        """With so many quantiles, one sort takes less time than finding them one by one."""
        return self.count <= (8 if self.n > LONG_ROW else 32)

    def problem(self, gpu: Gpu) -> Ranks:
        if self.qs:
            wanted: dict[str, Any] = {
                "ks": make_rows(self.count, self.qs.strides[0], [1], [0]),
                "method": self.method,
            }
        else:
            wanted = {"k": self.positions(None, _HOST)[0].item()}
            if self.nans == "skip":  # the rank then depends on the row, so the kernel works it out
                wanted |= {"method": self.method, "q": self.rounded_q}
        return self.ranks(gpu, self.count * (1 + self.pair), pair=self.pair, nans=self.nans, **wanted)

    @property
    def rounded_q(self) -> float:
        return torch.tensor(self.q, dtype=reference.wide_dtype(self.input.dtype), device=_HOST).item()

    def plan(self, problem: Ranks, config: RanksConfig | None) -> Plan:
        if not self.takes_config():
            tensors = map(self.ref, (*self.operand_names, *self.result_names))
            views = [View(buffer, spec.shape, spec.strides) for buffer, spec in tensors]
            return Plan(None, (TorchCall(self._by_sorting, tuple(views)),), 0)
        config, scratch, skips = config or choose_ranks_config(problem), Scratch(), self.nans == "skip"
        numbers = scratch.take(torch.int64, problem.rows) if skips else None
        buffers = RankBuffers(self.ref("input", wide=True)[0], self.buffer("qs"), None, self.buffer("indices"), numbers)
        steps = rank_steps(problem, config, buffers, scratch)
        dst = rows_of(self.result, self.dim, like=self.input, wide=False)
        programs, sizes = positions_grid(dst)
        given = buffers._asdict() | sizes | self.pointers("result", "values", "qs")
        given |= {"src": rows_of(self.input, self.dim), "found": problem.dst, "dst": dst, "qs": problem.ks}
        given |= {"q": float64_bits(self.rounded_q), "PAIR": self.pair, "METHOD": self.method}
        given["counts_ptr"] = self.buffer("numbers") if skips else None
        given["counts"] = rows_of(self.found(), self.dim, like=self.input, wide=False) if skips else None
        steps.append(launch(interpolate_kernel, programs, COPY_WARPS, given))
        return Plan(config, tuple(with_pdl(steps)), scratch.nbytes)

    def _by_sorting(self, input: Tensor, qs: Tensor, *results: Tensor) -> None:
        for result, found in zip(results, self.reference(input, qs), strict=True):
            result.copy_(found)

    @classmethod
    def differentiable_positions(cls, options: Options) -> Sequence[int]:
        *_, interpolation = options
        return range(2 if interpolation == "linear" else 1)  # the input, and q

    def saved(self) -> Sequence[str | None]:
        return "qs", "values", "indices"

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        """The elements' own gradient arises only in a second derivative, through that of q."""
        qs, indices = saved.qs, saved.indices
        grad, of_values, of_qs = grads.result, grads.values, None
        if grad is not None:
            weights = self._weights(qs, saved)
            shares = (
                reference.paired(grad * (1 - weights), grad * weights, self.dim).to(grad.dtype) if self.pair else grad
            )
            of_values = shares if of_values is None else shares + of_values
            if self.qs and self.qs.requires_grad and self.interpolation == "linear":
                of_qs = (grad * self._slopes(saved, weights)).movedim(self.dim, -1)
                of_qs = of_qs.sum_to_size(self.count).to(qs.dtype)
        of_input = of_values.new_zeros(self.input.shape)
        # Terms may meet in one element, and a GPU adds those of one scatter in any order. That changes no bit only for
        # the first two, which are added to zero.
        sizes = [1 + self.pair] * min(self.count, 1) + [1] * ((self.count - 1) * (1 + self.pair))
        for columns, terms in zip(*(each.split(sizes, self.dim) for each in (indices, of_values)), strict=True):
            of_input = _added_at(of_input, self.dim, columns, terms)
        return of_input, of_qs

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor]:
        qs, values, indices, of_input, of_qs = saved.qs, saved.values, saved.indices, tangents.input, tangents.qs
        with carrying_tangents():
            of_values = torch.zeros_like(values) if of_input is None else of_input.gather(self.dim, indices)
            if not self.pair:
                return of_values.clone(), of_values
            qs = qs if qs is None else unpack_dual(qs).primal
            weights, (low, high) = self._weights(qs, saved), reference.neighbours(of_values, self.dim)
            tangent = (1 - weights) * low + weights * high
            if of_qs is not None and self.interpolation == "linear":
                tangent = tangent + reference.along(of_qs, self.dim, values.ndim) * self._slopes(saved, weights)
            return tangent.to(values.dtype), of_values

    def _numbers(self, saved: Named) -> Tensor | None:
        return saved.numbers if self.nans == "skip" else None

    def _weights(self, qs: Tensor | None, saved: Named) -> Tensor:
        weights = self.positions(qs, saved.values.device, self._numbers(saved))[1]
        return weights.to(reference.wide_dtype(self.input.dtype))

    def _slopes(self, saved: Named, weights: Tensor) -> Tensor:
        """Returns the derivatives by q. As in torch, they are 0 where q falls on an element."""
        low, high = reference.neighbours(saved.values.to(weights.dtype), self.dim)
        n = self.n if (numbers := self._numbers(saved)) is None else numbers
        return ((high - low) * (n - 1)).where(weights != 0, 0)


@register
class Nanquantile(Quantile):
    """Its last result counts the elements of each row that are no NaN."""

    name, nans = "nanquantile", "skip"
    schema = Quantile.schema.removesuffix(")") + ", Tensor)"
    result_names = ("result", "values", "indices", "numbers")  # type: ignore[assignment]

    def outputs(self) -> list[TensorSpec]:
        return [*super().outputs(), self.found(dtype=torch.int64)]

    def saved(self) -> Sequence[str | None]:
        return *super().saved(), "numbers"


def _added_at(total: Tensor, dim: int, indices: Tensor, terms: Tensor) -> Tensor:
    """Scatters in place, unless a transform or a second derivative is at work."""
    if is_watched() or torch.is_grad_enabled():
        return total.scatter_add(dim, indices, terms)
    return total.scatter_add_(dim, indices, terms)
