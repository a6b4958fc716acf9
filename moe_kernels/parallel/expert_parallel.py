"""A layer's experts, spread over ranks."""

import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from moe_kernels.experts import Experts
from moe_kernels.ops.plan import Plan
from moe_kernels.ops.precision import autocast
from moe_kernels.parallel.dispatch import Dispatch
from moe_kernels.parallel.gradients import AverageGradient
from moe_kernels.parallel.groups import device_type_for
from moe_kernels.parallel.migration import expert_states, follow, migrate
from moe_kernels.parallel.placement import Placement


class ExpertParallel(Experts):
    """Stands where `experts` stood, but keeps only this rank's share of them, and sends tokens to the others.

    The parameters are DTensors with the names and whole shapes of the plain ones. Their gradients are those of the
    mean of the ranks' losses, as under DDP. Even with no tokens, a rank must join every forward and backward pass.

    Args:
        experts: all the layer's experts, perhaps on the meta device. The first rank's values are copied.
        group: the ranks to spread them over, by default all. Each row of a 2-D mesh holds all the experts, and
            gradients are averaged over the rows.
        max_tokens: the most tokens that any rank will pass. Every exchange is padded to it, so no counts are exchanged.

    Attributes:
        mesh: `group` as a mesh.
        placement: the experts on each rank of a row. `place` and `rebalance` change it.
    """

    runs_alongside = True  # tells MoE to hand over its shared expert

    def __init__(
        self, experts: Experts, group: dist.ProcessGroup | DeviceMesh | None = None, *, max_tokens: int | None = None
    ) -> None:
        if not isinstance(experts, Experts) or type(experts).forward is not Experts.forward:
            raise TypeError(f"ExpertParallel: experts must be a plain Experts, got {type(experts).__name__}")
        if isinstance(experts.w_up, DTensor):
            raise ValueError("ExpertParallel: experts must be whole, got sharded ones; apply FSDP afterwards")
        if experts.w_up_scale is not None:
            raise ValueError("ExpertParallel: experts must not be float8")
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"ExpertParallel: max_tokens must be positive, got {max_tokens}")
        mesh = _as_mesh(group, experts.w_up.device)
        if experts.num_experts % mesh.shape[-1]:
            raise ValueError(
                f"ExpertParallel: the size of group must divide the number of experts, {experts.num_experts}, "
                f"got {mesh.shape[-1]}; parallelize() chooses a size that does"
            )
        nn.Module.__init__(self)
        vars(self).update({name: value for name, value in vars(experts).items() if not name.startswith("_")})
        self.mesh, self.max_tokens = mesh, max_tokens
        self.placement = self._in_order = Placement.in_order(self.num_experts, mesh.shape[-1])
        self._seat_tables: tuple[Tensor, Tensor] | None = None  # None while the experts are in order
        self._has_trained = False
        for name, whole in experts._parameters.items():
            self.register_parameter(name, None if whole is None else _shard(whole, mesh))
        self.register_state_dict_post_hook(_save_in_expert_order)
        self.register_load_state_dict_pre_hook(_load_into_seats)

    @property
    def group(self) -> dist.ProcessGroup:
        """The ranks that this one exchanges tokens with."""
        return self.mesh.get_group(self.mesh.ndim - 1)

    @torch.compiler.disable
    def forward(
        self,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        plan: Plan | None = None,
        alongside: Callable[[Tensor], Tensor] | None = None,
    ) -> Any:
        """As `Experts.forward`. Given `alongside`, runs it on `x` while the tokens travel, and returns both results."""
        self._check(x, experts, weights, plan)
        places = None
        if plan is not None:
            experts = experts | (plan.row_of_slot >> 31)  # -1 where the plan drops a slot, in two launches
            places = None if plan.slot_of_place is None else plan.slot_of_place.shape[1]
        seats, group = self._seats_of(experts), self.group
        if group.size() == 1:
            y = Experts.forward(self._local(), x, seats, weights, plan if seats is experts else None)
            return y if alongside is None else (y, alongside(x))

        dispatch = Dispatch(seats, self.placement.seats_per_rank, group, places, self.max_tokens)
        dispatch.send(autocast("ExpertParallel", x)[0], weights)
        other = None if alongside is None else alongside(x)
        y = dispatch.combine(Experts.forward(self._local(), *dispatch.receive()))
        return y if alongside is None else (y, other)

    def _check(self, x: Tensor, experts: Tensor, weights: Tensor, plan: Plan | None) -> None:
        """Refuses bad arguments before anything is sent, so that no exchange is left half done."""
        if x.dim() != 2 or x.shape[1] != self.hidden_size:
            raise ValueError(f"ExpertParallel: x must have shape [tokens, {self.hidden_size}], got {list(x.shape)}")
        if experts.dim() != 2 or len(experts) != len(x) or experts.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"ExpertParallel: experts must be int32 or int64 of shape [{len(x)}, k], "
                f"got {experts.dtype} {list(experts.shape)}"
            )
        if weights.shape != experts.shape:
            raise ValueError(
                f"ExpertParallel: weights must have shape {list(experts.shape)}, got {list(weights.shape)}"
            )
        if plan is not None and (plan.row_of_slot.shape, plan.num_experts) != (experts.shape, self.num_experts):
            raise ValueError(
                f"ExpertParallel: plan must be made for {self.num_experts} experts and ids of shape "
                f"{list(experts.shape)}, got one for {plan.num_experts} and {list(plan.row_of_slot.shape)}"
            )
        if self.max_tokens is not None and len(x) > self.max_tokens:
            raise ValueError(f"ExpertParallel: x must have at most max_tokens = {self.max_tokens} tokens, got {len(x)}")

    def _seats_of(self, experts: Tensor) -> Tensor:
        if self._seat_tables is None:
            return experts
        if self._seat_tables[0].device != experts.device:
            self._seat_tables = self._seat_tables[0].to(experts.device), self._seat_tables[1].to(experts.device)
        seats, copies = self._seat_tables
        experts = experts.clamp(-1, self.num_experts)  # both ends index the last row, which holds no seat
        if seats.shape[1] == 1:
            return seats[:, 0][experts]
        first = self.group.rank()  # ranks with one token each do not all start at the same replica
        turns = torch.arange(first, first + len(experts), device=experts.device)
        return seats[experts, turns[:, None] % copies[experts]]

    def _local(self) -> Experts:
        """This rank's experts as plain tensors, with the settings: all that the methods of `Experts` read."""

        def local(parameter: Any) -> Tensor:
            tensor = parameter.to_local()
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                return tensor
            # The parameter's mesh, not the layer's: FSDP takes the replicas' dimension away, and averages over it.
            return AverageGradient.apply(tensor, parameter.device_mesh, self._on_gradient)

        tensors = {name: None if value is None else local(value) for name, value in self._parameters.items()}
        return cast(Experts, SimpleNamespace(**vars(self), **tensors))

    def _on_gradient(self) -> None:
        if self.w_up.shape[0] > self.num_experts:
            raise RuntimeError(
                "ExpertParallel: a placement with replicas is for serving, as training would draw the copies apart; "
                "freeze the experts, or place them without replicas"
            )
        self._has_trained = True

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises the experts in their default placement: shards differ and replicas agree, whatever the seeds."""
        if self._seat_tables is not None:
            self.place(self._in_order)
        w_up = cast(DTensor, self.w_up)
        mesh, shard = w_up.device_mesh, 0
        for dim, placement in enumerate(w_up.placements):
            if not placement.is_replicate():
                shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
        seed = distribute_tensor(torch.randint(2**31, (1,), device=mesh.device_type), mesh).to_local().item()
        with torch.random.fork_rng([w_up.device] if w_up.is_cuda else []):
            generator = torch.cuda.default_generators[w_up.get_device()] if w_up.is_cuda else torch.default_generator
            generator.manual_seed(int(seed) + shard)
            Experts.reset_parameters(self._local())

    def rebalance(
        self, load: Tensor | Sequence[float], *, replicas: int = 0, optimizer: Optimizer | None = None
    ) -> Placement:
        """Sums each rank's `load` [E] over the mesh, and applies and returns `Placement.balanced` of it."""
        total = torch.as_tensor(load).detach().to(self.mesh.device_type, torch.float64, copy=True)
        if total.shape != (self.num_experts,):
            raise ValueError(f"ExpertParallel: load must have shape [{self.num_experts}], got {list(total.shape)}")
        for group in self.mesh.get_all_groups():
            dist.all_reduce(total, group=group)
        self.place(Placement.balanced(total, self.group.size(), replicas=replicas), optimizer=optimizer)
        return self.placement

    @torch.inference_mode(False)  # what it makes outlives the call
    @torch.no_grad()
    def place(self, placement: Placement, *, optimizer: Optimizer | None = None) -> None:
        """Moves the experts, with any gradients, to `placement`. All ranks call it alike, between steps.

        In training, pass the `optimizer`: its state moves too, and its `state_dict` stays in the experts' own order.
        A placement with replicas is for serving, and gives the layer new parameters.
        """
        if isinstance(self, FSDPModule):
            self.reshard()
        self._check_placement(placement, optimizer)
        if optimizer is None and self._has_trained and self.training and len(placement.seats) == self.w_up.shape[0]:
            warnings.warn(
                "ExpertParallel: moving experts in training without optimizer= leaves its state with the wrong experts",
                stacklevel=3,
            )
        for name, parameter in list(self.named_parameters()):
            moved = migrate(cast(DTensor, parameter), self.placement, placement, self.group)
            if moved.shape != parameter.shape:
                setattr(self, name, nn.Parameter(moved, parameter.requires_grad))
                continue
            parameter.copy_(moved)
            state = {} if optimizer is None else optimizer.state.get(parameter, {})
            for _, tensor in expert_states({**state, ".grad": parameter.grad}):
                tensor.copy_(migrate(tensor, self.placement, placement, self.group))
        self.placement = placement
        self._seat_tables = None if placement == self._in_order else _seat_tables(placement, self.w_up.device)
        if optimizer is not None:
            follow(optimizer, self)

    def _check_placement(self, placement: Placement, optimizer: Optimizer | None) -> None:
        if not isinstance(placement, Placement):
            raise TypeError(f"ExpertParallel: placement must be a Placement, got {type(placement).__name__}")
        agreed = {placement}
        for group in self.mesh.get_all_groups():
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, agreed, group)
            agreed = set().union(*gathered)
        if len(agreed) > 1:
            raise ValueError(f"ExpertParallel: placement must be the same on every rank, got {len(agreed)} different")
        if (placement.num_experts, placement.num_ranks) != (self.num_experts, self.group.size()):
            raise ValueError(
                f"ExpertParallel: placement must be for {self.num_experts} experts on {self.group.size()} ranks, "
                f"got one for {placement.num_experts} on {placement.num_ranks}"
            )
        resized = placement.seats_per_rank != self.placement.seats_per_rank
        if resized and (optimizer is not None or isinstance(self, FSDPModule)):
            raise ValueError(
                "ExpertParallel: placement must keep the number of seats under an optimizer or FSDP, "
                f"{self.placement.seats_per_rank} a rank, got {placement.seats_per_rank}"
            )
        splits_seats = any(getattr(p, "dim", None) == 0 for p in cast(DTensor, self.w_up).placements[:-1])
        if splits_seats:
            raise ValueError("ExpertParallel: placement cannot change once FSDP has sharded the experts on dimension 0")

    def to_expert_order(self, tensor: DTensor) -> DTensor:
        """From a tensor laid out like a parameter, such as its gradient, to the plain layer's order. A collective."""
        return tensor if self._seat_tables is None else migrate(tensor, self.placement, self._in_order, self.group)

    def to_seat_order(self, tensor: DTensor) -> DTensor:
        """The reverse of `to_expert_order`."""
        return tensor if self._seat_tables is None else migrate(tensor, self._in_order, self.placement, self.group)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mesh={tuple(self.mesh.shape)}"


def _as_mesh(group: dist.ProcessGroup | DeviceMesh | None, device: torch.device) -> DeviceMesh:
    if isinstance(group, DeviceMesh):
        if group.ndim > 2:
            raise ValueError(f"ExpertParallel: group must be a mesh of 1 or 2 dimensions, got {group.ndim}")
        return group
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "ExpertParallel: group must be a DeviceMesh or a ProcessGroup that holds this rank, "
            f"after init_process_group(), got {group!r}"
        )
    return DeviceMesh.from_group(group, device_type_for(device, group))


def _shard(whole: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    source = whole.detach().clone(memory_format=torch.contiguous_format)  # the broadcast to replicas writes into it
    return nn.Parameter(distribute_tensor(source, mesh, placements), whole.requires_grad)


def _seat_tables(placement: Placement, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each expert's seats [E + 1, most] and their number [E + 1]. The last row is for skipped ids."""
    rows = [*placement.seats_by_expert(), [-1]]
    most, device = max(map(len, rows)), torch.device("cpu") if device.type == "meta" else device
    seats = torch.tensor([row + [-1] * (most - len(row)) for row in rows], device=device)
    return seats, torch.tensor(list(map(len, rows)), device=device)


def _save_in_expert_order(layer: ExpertParallel, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, _ in layer.named_parameters():
        state[prefix + name] = layer.to_expert_order(state[prefix + name])


def _load_into_seats(layer: ExpertParallel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Also takes whole tensors, as the plain layer saves them. A wrong shape is left for torch to report."""
    for name, parameter in layer.named_parameters():
        value, like = state.get(prefix + name), cast(DTensor, parameter)
        if not isinstance(value, Tensor) or value.shape != (layer.num_experts, *like.shape[1:]):
            continue
        if not isinstance(value, DTensor):
            value = distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None)
        state[prefix + name] = layer.to_seat_order(value)
