"""`step_in_backward`: gradients are applied in buckets, and freed, while backward runs.

A bucket is an ordinary call of the engine in which the other gradients are absent. The last one
goes when backward ends, and `step` then only reports.
"""

import warnings
import weakref
from contextlib import ExitStack
from itertools import chain
from math import inf
from typing import Any

import torch
from torch import Tensor

from fastopt.backends.spans import Extras
from fastopt.optim.tally import Tally
from fastopt.system.extension import grads_of, same_items
from fastopt.system.locks import Lock

from . import autograd, modes, refusals, updated
from .engine import TorchEngine, labels_of
from .hooks import GradientHooks
from .stacks import stacks_of

# Each bucket's call looks at every parameter, so a large model has larger buckets and not more.
MOST_BUCKETS, LEAST_BUCKET_BYTES = 32, 4 << 20


class BackwardStepper:
    """The parameters' hooks hold this object, which goes away with its optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, engine: TorchEngine) -> None:
        refusals.require_supported(engine, optimizer.param_groups)
        self._optimizer: Any = weakref.ref(optimizer, self._detach)
        self._engine, self._lock = engine, Lock()  # each GPU has a thread for its hooks
        self._hooks = GradientHooks()

        # Of the backward pass that is running. The dicts are by parameter's id.
        self._pass: Any = None  # a weak reference to its `Ending`
        self._awaited_bytes: dict[int, int] = {}  # of the gradients to come, on the host
        self._arrived: dict[int, Tensor] = {}  # those whose gradient awaits a bucket
        self._room = 0.0  # bytes, until the bucket is full
        self._bucket_bytes = self._largest_bytes = 0
        self._stacks: list[set[int]] | None = None
        self._streams = autograd.Streams()
        self._open_step = ExitStack()

        # From a step's first bucket until `step`:
        self.tally: Tally | None = None
        self._updated: dict[int, Tensor] = {}
        self._options: list[bytes] = []  # each group's, as the first bucket got them

        self.follow_parameters()
        refusals.watch_scalers()
        engine.in_backward = self

    def follow_parameters(self) -> None:
        self._hooks.follow(self._optimizer().param_groups, self._on_gradient)

    def _on_gradient(self, param: Tensor) -> None:
        """Backward's kernels leave the caches cold, which makes each line here slow. So a gradient
        that neither starts the pass nor fills the bucket is only noted."""
        size = self._awaited_bytes.pop(key := id(param), inf)
        if size < self._room:
            self._room -= size
            self._arrived[key] = param
        else:
            self._take(param)

    def _take(self, param: Tensor) -> None:
        with self._lock:
            if self._pass is None and not self._begin_pass(param):
                return
            if (key := id(param)) in self._updated:
                param.grad = None
                raise RuntimeError(updated.NEEDED_AGAIN.format(self._label_of(param)))
            self._arrived[key] = param
            if param.is_cuda:
                self._streams.note(param.get_device())
            self._room -= param.nbytes
            if self._room <= 0:
                self._apply_full_bucket(param)

    def _begin_pass(self, first: Tensor) -> bool:
        """Whether this backward pass is to take a step."""
        if self.tally:
            first.grad = None
            raise RuntimeError(
                "a second backward before step is refused, since step_in_backward has applied the "
                "gradients of the first: put all but the last in `with opt.accumulating():`"
            )
        if self._engine.accumulates:
            return False
        groups = self._optimizer().param_groups
        refusals.require_supported(self._engine, groups)
        refusals.require_unscaled()
        modes.require_training(groups, "step_in_backward")
        self.follow_parameters()
        sizes = [param.nbytes for param in self._hooks.params]
        pairs = zip(self._hooks.params, sizes, strict=True)
        self._awaited_bytes = {id(x): size for x, size in pairs if x.is_cpu and x is not first}
        self._bucket_bytes = max(sum(sizes) // MOST_BUCKETS, LEAST_BUCKET_BYTES)
        self._largest_bytes = max(sizes, default=0)
        self._room, self._stacks = self._bucket_bytes, None
        self._pass = weakref.ref(autograd.Ending(self._apply_rest), self.end_pass)
        return self._hooks.covers(first)

    def _apply_full_bucket(self, latest: Tensor) -> None:
        """Apply the gradients that have arrived, except those that must wait for a later bucket."""
        self._room, arrived = self._bucket_bytes, self._arrived.copy()
        bucket = {key: x for key, x in arrived.items() if not autograd.has_alias(x)}
        shared = sum(x.nbytes for key, x in arrived.items() if key not in bucket)
        if shared > self._bucket_bytes + self._largest_bytes:
            warnings.warn(
                "step_in_backward keeps the gradients of weights whose memory another tensor "
                "shares, since backward may yet read them. To save memory, let go of the model's "
                "state_dict() and other views, and do not retain the graph",
                RuntimeWarning,
                stacklevel=1,
            )
        if not self._hooks.runs_last(latest):
            bucket.pop(id(latest), None)  # the caller's own hooks have yet to see its gradient
        if self._stacks is None:
            groups, threads = self._optimizer().param_groups, self._extras().threads
            self._stacks = list(stacks_of(groups, self._engine.groups.rule, threads))
        for stack in self._stacks:
            if not stack <= bucket.keys():
                for key in stack:
                    bucket.pop(key, None)
        if bucket:
            self._apply(bucket)

    def _apply_rest(self) -> None:
        """The last bucket, which also has gradients that no hook saw: earlier micro-batches'."""
        with self._lock:
            try:
                others = [x for x in self._hooks.params if id(x) not in self._updated]
                if rest := _with_gradients(others):
                    self._hooks.reattach(rest[key] for key in rest.keys() - self._arrived.keys())
                    self._apply(rest)
            finally:
                self.end_pass()

    def end_pass(self, _: Any = None) -> None:
        """Forget the backward pass, also one that failed and whose graph lives on."""
        with self._lock:
            if ending := self._pass and self._pass():
                ending.cancel()
            self._pass, self._streams = None, autograd.Streams()
            self._awaited_bytes, self._arrived = {}, {}
            self._open_step.close()

    def _extras(self) -> Extras:
        self._engine.follow_threads()
        return self._engine.extras(None, False)

    def _apply(self, bucket: dict[int, Tensor]) -> None:
        optimizer, engine = self._optimizer(), self._engine
        if not engine.opener:
            self._open_step.enter_context(engine.open_step(lambda: None))
        # The glue reads only tensors of torch's own types.
        with engine.lock, updated.unmarked(list(self._updated.values())):
            weights, grads, *rest = engine.call(optimizer.param_groups, optimizer.state)
            pairs = zip(engine.active, grads, strict=True)
            grads = [grad if id(param) in bucket else None for param, grad in pairs]
            if not self.tally:
                self._options = self._present_options()
            tally = self.tally or Tally(self._extras())
            self._streams.wait_for_others()
            tally.run(engine.step, (weights, grads, *rest))
            self._streams.wait_for_others()  # which may reuse a gradient's memory once it is freed
        self.tally = tally
        self._updated |= bucket
        for key, param in bucket.items():
            param.grad = None
            self._arrived.pop(key, None)
        updated.mark(bucket.values())

    def _present_options(self) -> list[bytes]:
        self._engine.follow_edits()
        return [group.record.tobytes() for group in self._engine.groups.groups]

    def end_step(self) -> bool:
        """Finish and report the step that backward took. False if there is none."""
        with self._lock:
            self.end_pass()
            if not (tally := self.tally):
                self.follow_parameters()  # there may be no hook yet, as when all modules were lazy
                self._hooks.reattach(self._hooks.params)
                return False
            optimizer, done, self._updated = self._optimizer(), self._updated, {}
            optimizer.last_step = None
            try:
                updated.unmark(done.values())
                was_edited = self._was_edited()
                # Set by hand, or left by a backward pass that failed.
                left = _with_gradients(self._hooks.params)
                if rest := {key: param for key, param in left.items() if key not in done}:
                    self._apply(rest)
            finally:
                self._forget_step()
        tally.raise_if_bad()
        optimizer.last_step = tally.info
        if was_edited:
            raise RuntimeError(
                "param_groups was edited between backward and step, but step_in_backward had "
                "applied this step with the earlier values: edit it before backward"
            )
        if late := [param for key, param in left.items() if key in done]:
            raise RuntimeError(
                f"{self._label_of(late[0])} was given a gradient after step_in_backward had "
                "updated it: add that term to the loss"
            )
        return True

    def free_gradients(self) -> None:
        """After an ordinary step in the place of backward's, for a loop with no `zero_grad`."""
        for param in self._hooks.params:
            param.grad = None

    def _was_edited(self) -> bool:
        """Whether a group has other hyperparameters now than the first bucket got."""
        optimizer, engine = self._optimizer(), self._engine
        if not engine.must_follow and same_items(optimizer.param_groups, engine.groups.seen):
            return False
        with engine.lock:
            engine.call(optimizer.param_groups, optimizer.state)
            return self._present_options()[: len(self._options)] != self._options

    def refuse_dropping(self) -> None:
        """For `zero_grad`, which in the place of `step` is meant to drop the gradients."""
        was_applied = self.tally is not None
        self._forget_step()
        if was_applied:
            advice = (
                "zero_grad was called with no step, but these gradients have been applied. A "
                "backward pass that is not to train belongs in `with opt.accumulating():`. "
            )
            raise RuntimeError(refusals.needs_all_gradients("Skipping a step", advice))

    def _forget_step(self) -> None:
        with self._lock:
            self.end_pass()
            updated.unmark(self._updated.values())
            self.tally, self._updated = None, {}

    def _label_of(self, param: Tensor) -> str:
        groups = self._optimizer().param_groups
        pairs = zip(chain(*(x["params"] for x in groups)), labels_of(groups), strict=True)
        return next(label for other, label in pairs if other is param)

    def remove(self) -> None:
        if self._engine.in_backward is self:
            try:
                self.end_step()
            finally:
                self._detach()

    def _detach(self, _: Any = None) -> None:
        self._forget_step()
        self._hooks.remove()
        self._engine.in_backward = self._optimizer = None


def _with_gradients(params: list[Tensor]) -> dict[int, Tensor]:
    pairs = zip(params, grads_of(params), strict=True)
    return {id(param): param for param, grad in pairs if grad is not None}


class Handle:
    """What `step_in_backward` returns. As with torch's hooks, a `with` block removes it."""

    def __init__(self, stepper: BackwardStepper) -> None:
        self._stepper = weakref.ref(stepper)

    def remove(self) -> None:
        """Go back to ordinary steps."""
        if stepper := self._stepper():
            stepper.remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
