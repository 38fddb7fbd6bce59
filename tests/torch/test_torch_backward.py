"""step_in_backward gives the bits of an ordinary step, or says why it cannot."""

import copy
import gc
import pickle
import signal
import threading
import weakref

import pytest
import torch
from table import VARIANTS, each
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import assert_same_bits, normal, parameters, params_of, through_a_file

import fastopt
from fastopt import rules
from fastopt.torch import SGD, AdamW, Muon, Optimizer, ScheduleFreeAdamW, backward

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(backward, "LEAST_BUCKET_BYTES", 1)


class Network(nn.Module):
    """Its table is tied to its output, and only odd batches use `sometimes`."""

    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.table = run, nn.Embedding(13, 7)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(3))
        self.sometimes, self.never = nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, batch):
        tokens = ((torch.arange(6) * 5 + batch) % 13).to(self.table.weight.device)
        x = self.table(tokens)
        for layer in self.layers:
            x = self.run(layer, x)
        x = self.sometimes(x) if batch % 2 else x
        return nn.functional.cross_entropy(x @ self.table.weight.T, tokens.flip(0))


def pair(make=AdamW, build=Network, **options):
    """A model and an optimizer that step in backward, and their like with ordinary steps."""
    runs = [(model, make(model.parameters(), **options)) for model in (build(), build())]
    runs[0][1].step_in_backward()
    return runs


def train(model, opt, batches):
    for batch in batches:
        model(batch).backward()
        opt.step()
        opt.zero_grad()


def assert_same(runs):
    assert_same_bits(runs[0][1], runs[1][1])
    assert runs[0][1].last_step == runs[1][1].last_step


def assert_trains_alike(runs, batches=range(4)):
    for run in runs:
        train(*run, batches)
    assert_same(runs)


def weights(opt):
    return [param.detach().clone() for param in params_of(opt)]


def have_moved(opt, before):
    return [not torch.equal(x, y) for x, y in zip(params_of(opt), before, strict=True)]


def by_axes(params, rule="AdamW"):
    params = list(params)
    vectors = [param for param in params if param.ndim < 2]
    return [{"params": [x for x in params if x.ndim > 1]}, {"params": vectors, "rule": rule}]


@each("rule", {x.__name__: x(lr=0.01) for x in rules.BUILTIN})
def test_every_rule_gives_the_bits_of_an_ordinary_step(rule):
    assert_trains_alike(pair(lambda params: Optimizer(by_axes(params, "LAMB"), rule)), range(3))


FORMATS = {
    "float64": (torch.float64, {"max_grad_value": 0.01}),
    "low bits": (torch.bfloat16, {"state_dtype": "bfloat16", "ema_decay": 0.9}),
    "compact": (torch.bfloat16, {"state_dtype": "int8", "master_weights": False}),
    "float16": (torch.float16, {}),
    "reference": (torch.float32, {"backend": "numpy"}),
    "checked": (torch.float32, {"check": "full"}),
}


@each("storage", FORMATS)
def test_every_storage_gives_the_bits_of_an_ordinary_step(storage):
    dtype, options = storage
    assert_trains_alike(pair(AdamW, lambda: Network().to(dtype), lr=0.01, **options))


@pytest.mark.slow
@each("rule", {**VARIANTS, "Muon": rules.Muon()})
def test_every_variant_gives_those_bits_in_narrow_storage(rule):
    for state_dtype in (None, "bfloat16", "int8"):
        options = {"state_dtype": state_dtype, "master_weights": state_dtype is None}
        runs = pair(
            lambda params, options=options: Optimizer(by_axes(params), rule, **options),
            lambda: Network().bfloat16(),
        )
        assert_trains_alike(runs, range(3))


@pytest.mark.slow
def test_numba_gives_those_bits():
    assert_trains_alike(pair(backend="numba"))


def test_muons_stacks_stay_whole_and_go_while_backward_runs(monkeypatch):
    for module in ("torch.stacks", "backends.muon.plan"):  # two matrices to a stack
        monkeypatch.setattr(f"fastopt.{module}.HOST_STACK", 70)
    opts = [Muon(parameters(torch.float64, [(5, 7)] * 7), lr=0.1, threads=1) for _ in range(2)]
    opts[0].step_in_backward()
    held = []
    for opt in opts:
        x, params = normal((5, 7), torch.float64, 9).requires_grad_(), params_of(opt)
        x.register_hook(lambda _, own=params: held.append(sum(p.grad is not None for p in own)))
        x = x.sin()
        for param in params:
            x = (x * param).sin()
        x.sum().backward()
        opt.step()
    assert_same_bits(*opts)
    assert held == [0, 7]


def test_complex_channels_last_scalar_empty_and_plain_tensors():
    def build():
        plain = normal((3,), torch.float32, 0).requires_grad_()
        last = normal((4, 3, 2, 2), torch.float32, 1).to(memory_format=torch.channels_last)
        return AdamW([*parameters(), *parameters(torch.complex64), plain, nn.Parameter(last)])

    opts = build(), build()
    opts[0].step_in_backward()
    for opt in opts:
        train(lambda _, opt=opt: sum(x.abs().sin().sum() for x in params_of(opt)), opt, range(3))
    assert_same_bits(*opts)
    assert type(params_of(opts[0])[-2]) is torch.Tensor


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_sparse_gradients(name):
    def build():
        model = Network()
        model.sparse = nn.Embedding(20, 7, sparse=True)
        model.run = lambda layer, x: layer(x) + model.sparse(x.detach().argmax(1))
        return model

    options = {"momentum": 0.9} if name == "SGD" else {}
    assert_trains_alike(pair(getattr(fastopt.torch, name), build, lr=0.1, **options))


def test_a_scheduler_one_state_dict_and_a_resume():
    runs = pair()
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(x, 0.1, total_steps=9) for _, x in runs]
    for (model, opt), scheduler in zip(runs, schedulers, strict=True):
        for batch in range(6):
            model(batch).backward()
            opt.step()
            scheduler.step()
            opt.zero_grad()
            if batch == 2:
                opt.load_state_dict(through_a_file(opt.state_dict()))
    assert_same(runs)
    assert runs[0][1].last_step.step == 6


def test_a_step_counts_once_when_its_first_buckets_start_new_state():
    opts = [SGD(parameters(shapes=[(3,)] * 3), lr=0.1) for _ in range(2)]
    opts[0].step_in_backward()
    for opt in opts:
        old, second, first = params_of(opt)
        train(lambda _, old=old: old.sum(), opt, range(2))
        ((old.sin() * second).sin() * first).sum().backward()
        opt.step()
    assert opts[0].last_step == opts[1].last_step == (3, 0.1, None, False)


@pytest.mark.parametrize("batches", [(1, 0), (0, 2, 1)], ids=["earlier only", "last only"])
def test_micro_batches(batches):
    runs = pair()
    for model, opt in runs * 2:
        before = weights(opt)
        with opt.accumulating():
            for batch in batches[:-1]:
                model(batch).backward()
        assert not any(have_moved(opt, before))
        train(model, opt, batches[-1:])
    assert_same(runs)


def test_a_step_after_only_accumulating_is_an_ordinary_one():
    runs = pair()
    for model, opt in runs:
        with opt.accumulating():
            train(model, opt, range(2))
    assert_trains_alike(runs)


def most_bytes_held(model, opt):
    """Of gradients, during one step. Each is followed until its memory is freed."""
    alive, most = weakref.WeakSet(), [0]

    def note(grad):
        alive.add(grad.untyped_storage())
        most.append(sum(x.nbytes() for x in alive))

    for param in params_of(opt):
        param.register_post_accumulate_grad_hook(lambda param: note(param.grad))
    with opt.step_in_backward():
        model().backward()
        assert not alive and all(param.grad is None for param in params_of(opt))
        opt.step()
    return max(most)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_it_holds_the_largest_gradient_and_one_bucket(monkeypatch, reentrant):
    monkeypatch.setattr(backward, "LEAST_BUCKET_BYTES", bucket := 3000)
    layers = [nn.Linear(16, 16) for _ in range(20)]
    layers[10] = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, 16))

    def model():
        x = torch.ones(2, 16, requires_grad=True)
        for layer in layers:
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return x.sum()

    opt = AdamW(nn.ModuleList(layers).parameters())
    assert bucket < most_bytes_held(model, opt) <= bucket + 64 * 16 * 4


@pytest.mark.filterwarnings("ignore:None of the inputs")  # in the outer one's first run
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant):
    def run(layer, x):
        def nested(x):
            return checkpoint(layer, x.sin(), use_reentrant=reentrant)

        return checkpoint(nested, x, use_reentrant=reentrant)

    assert_trains_alike(pair(build=lambda: Network(run)))


def shared_layer(reentrant, detached=False):
    """One weight, in two checkpoints."""
    weight, scale = parameters(shapes=[(4, 4), (4,)])

    def model(batch):
        x = normal((2, 4), torch.float32, batch).requires_grad_()
        first = (lambda x: (x @ weight.detach()).sin()) if detached else lambda x: x @ weight
        x = checkpoint(first, x * scale, use_reentrant=reentrant)
        return checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=reentrant).sum()

    return model, SGD([weight, scale], lr=0.1)


def test_checkpoints_that_are_not_reentrant_may_share_a_weight():
    runs = shared_layer(False), shared_layer(False)
    runs[0][1].step_in_backward()
    assert_trains_alike(runs)


@pytest.mark.parametrize(("reentrant", "detached"), [(True, False), (True, True), (False, True)])
def test_recomputing_with_an_updated_weight_is_an_error(reentrant, detached):
    model, opt = shared_layer(reentrant, detached)
    opt.step_in_backward()
    with pytest.raises(RuntimeError, match=r"weight of shape \(4, 4\).*uses it again"):
        model(0).backward()


def test_a_second_gradient_from_outside_a_reentrant_checkpoint_is_an_error():
    opt = SGD([("bias", bias := nn.Parameter(torch.ones(3)))], lr=0.1)
    opt.step_in_backward()
    with pytest.raises(RuntimeError, match=r"updated bias already.*use_reentrant=False"):
        checkpoint(lambda x: x + bias, bias + 1, use_reentrant=True).sum().backward()


ALIASES = {"detach": torch.Tensor.detach, "data": lambda x: x.data, "view": lambda x: x.data.T}


@each("alias", ALIASES)
def test_a_weight_waits_while_backward_still_needs_a_detached_use_of_it(alias):
    def build():
        model = Network()
        model.run = lambda layer, x: layer(x @ alias(model.layers[2][0].weight))
        return model

    assert_trains_alike(pair(build=build, lr=0.1))


def test_views_that_cost_the_saving_are_warned_of():
    runs = pair()
    views = runs[0][0].state_dict()
    with pytest.warns(RuntimeWarning, match="let go of the model's state_dict"):
        assert_trains_alike(runs)
    assert torch.equal(views["table.weight"], runs[1][0].table.weight)


def test_the_callers_later_hooks_see_each_gradient():
    def clamp(param):
        param.grad.clamp_(-0.01, 0.01)

    runs = pair(SGD, lr=0.1)
    for _, opt in runs:
        for param in params_of(opt):
            param.register_post_accumulate_grad_hook(clamp)
    assert_trains_alike(runs)


def test_closures_and_step_hooks():
    runs, calls = pair(), []
    for model, opt in runs:

        def closure(model=model, opt=opt):
            opt.zero_grad()
            (loss := model(1)).backward()
            return loss

        opt.register_step_pre_hook(lambda *_: calls.append("before"))
        opt.register_step_post_hook(lambda opt, *_: calls.append(opt.last_step.step))
        calls.extend([opt.step(closure).item() for _ in range(2)])
    assert calls[:6] == calls[6:] and calls[:4] == ["before", 1, "before", 2]
    assert_same(runs)


def test_parameters_that_are_added_thawed_frozen_and_taken_out():
    runs = [(model, AdamW(model.layers.parameters())) for model in (Network(), Network())]
    for model, _ in runs:
        model.layers[0].requires_grad_(False)
    runs[0][1].step_in_backward()
    assert_trains_alike(runs)
    for model, opt in runs:
        model.layers[0].requires_grad_()
        model.layers[1].requires_grad_(False)
        opt.add_param_group({"params": model.sometimes.parameters(), "lr": 0.1})
        del opt.state[opt.param_groups[0]["params"].pop()]
    model, opt = runs[0]
    held = []
    model.table.weight.register_hook(lambda _: held.extend(x.grad for x in params_of(opt)))
    assert_trains_alike(runs, [1, 3])
    assert held == [None] * 14
    assert torch.equal(*(model.layers[2][0].bias.grad for model, _ in runs))


def test_replaced_and_lazy_parameters():
    def build():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(2, 3), nn.LazyLinear(4))
        return layers, AdamW(layers.parameters())

    opts = []
    for in_backward in (True, False):
        layers, opt = build()
        if in_backward:
            opt.step_in_backward()
        for _ in range(2):
            train(lambda _, own=layers: own(torch.ones(2)).square().sum(), opt, range(2))
            opt.replace(layers[1].bias, new := nn.Parameter(layers[1].bias.detach() + 1))
            layers[1].bias = new
        opts.append(opt)
    assert_same_bits(*opts)


def test_a_model_with_only_lazy_modules_joins_after_its_first_step():
    model = nn.LazyLinear(4)
    opt = AdamW(model.parameters())
    opt.step_in_backward()
    train(lambda _: model(torch.ones(2)).sum(), opt, range(1))
    model(torch.ones(2)).sum().backward()
    assert model.weight.grad is None
    opt.step()
    assert opt.last_step.step == 2


@pytest.mark.parametrize("part", ["", "layers"])
def test_parameters_whose_tensors_are_swapped_join_again_after_one_step(part, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    runs = pair()
    assert_trains_alike(runs, [1])
    for model, _ in runs:
        model.get_submodule(part).float()
    assert_trains_alike(runs, [1])
    model, held = runs[0][0], []
    model.table.weight.register_hook(lambda _: held.append(model.layers[2][0].weight.grad))
    assert_trains_alike(runs, [1])
    assert held == [None]


def test_after_a_swap_a_loop_with_no_zero_grad_applies_each_gradient_once(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    runs = (model, opt), _ = pair()
    model.float()
    for batch in range(3):
        model(batch).backward()
        opt.step()
    train(*runs[1], range(3))
    assert_same(runs)


def test_gradients_may_be_deleted_before_step():
    runs = (model, opt), _ = pair()
    train(*runs[1], [0])
    model(0).backward()
    for param in model.parameters():
        del param.grad
    opt.step()
    assert_same(runs)


def test_two_optimizers_share_a_model_but_not_a_parameter():
    models = Network(), Network()
    both = [[SGD(x.table.parameters(), 0.1), AdamW(x.layers.parameters())] for x in models]
    for opt in both[0]:
        opt.step_in_backward()
    for model, opts in [*zip(models, both, strict=True)] * 2:
        model(0).backward()
        for opt in opts:
            opt.step()
            opt.zero_grad()
    for opts in zip(*both, strict=True):
        assert_same_bits(*opts)
    with pytest.raises(ValueError, match="another optimizer"):
        SGD(models[0].parameters()).step_in_backward()


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}


@each("duplicate", COPIES)
@pytest.mark.parametrize("before_step", [False, True])
def test_a_copy_has_whole_steps_and_goes_on_with_ordinary_ones(duplicate, before_step):
    runs = pair(build=lambda: Network(nn.Module.__call__))
    for model, opt in runs:
        model(1).backward()
        if not (before_step and opt is runs[0][1]):
            opt.step()
            opt.zero_grad()
    model, opt = duplicate(runs[0])
    assert {type(param) for param in params_of(opt)} == {nn.Parameter}
    model(0).backward()
    assert model.table.weight.grad is not None
    opt.zero_grad()
    assert_trains_alike([(model, opt), runs[1]])


def test_after_remove_steps_are_ordinary():
    runs = pair()
    model, opt = runs[0]
    assert_trains_alike(runs)
    handle = opt.step_in_backward()
    handle.remove()
    handle.remove()
    assert not any(param._post_accumulate_grad_hooks for param in params_of(opt))
    assert_trains_alike(runs)
    opt.step_in_backward()
    handle.remove()  # which is no handle for these hooks
    model(0).backward()
    assert model.table.weight.grad is None


@pytest.mark.parametrize("before_step", [False, True])
def test_a_dropped_optimizer_goes_at_once_and_takes_its_hooks(before_step):
    model = Network()
    opt = AdamW(model.parameters())
    handle = opt.step_in_backward()
    train(model, opt, range(2))
    if before_step:
        model(0).backward()
    gone = [weakref.ref(x) for x in (opt, opt.state[model.table.weight]["exp_avg"])]
    gc.disable()
    try:
        del opt
        assert [x() for x in gone] == [None, None]
    finally:
        gc.enable()
    model(0).backward()
    assert model.table.weight.grad is not None and type(model.table.weight) is nn.Parameter
    handle.remove()


def test_a_model_that_holds_its_optimizer_is_collected():
    model = Network()
    model.opt = AdamW(model.parameters())
    model.opt.step_in_backward()
    train(model, model.opt, range(2))
    gone = weakref.ref(model.table.weight)
    del model
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"on_nonfinite": "skip"}], ids=str)
def test_what_needs_the_whole_norm_is_refused_also_when_it_is_set_later(options):
    with pytest.raises(ValueError, match="StableAdamW"):
        AdamW(parameters(), **options).step_in_backward()
    model, opt = pair()[0]
    opt.param_groups[0].update(options)
    before = weights(opt)
    with pytest.raises(ValueError, match="StableAdamW"):
        model(0).backward()
    assert not any(have_moved(opt, before))


@pytest.mark.parametrize("option", ["offload", "capturable"])
def test_offloading_and_capture_are_refused(option):
    with pytest.raises(ValueError, match=f"{option}=True"):
        AdamW(parameters(), **{option: True}).step_in_backward()


@pytest.mark.parametrize("fused", [None, True])
def test_a_scaler_is_refused_before_anything_moves_and_still_serves_others(fused):
    runs, scaler = pair(fused=fused), torch.amp.GradScaler("cpu")
    assert_trains_alike(runs, [0])
    (model, opt), (other, ordinary) = runs
    with pytest.raises(RuntimeError, match=r"GradScaler.*StableAdamW"):
        scaler.scale(model(0)).backward()
    assert_same(runs)
    opt.zero_grad()
    scaler.scale(other(1)).backward()
    scaler.step(ordinary)
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    disabled.scale(model(1)).backward()
    disabled.step(opt)
    assert_same(runs)


def test_a_scaler_that_did_not_scale_the_loss_itself_is_refused_afterwards():
    (model, opt), scaler = pair()[0], torch.amp.GradScaler("cpu")
    (model(0) * scaler.scale(torch.ones(()))).backward()
    with pytest.raises(RuntimeError, match="has applied scaled gradients"):
        scaler.step(opt)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_torchs_clipping_raises_where_it_would_clip_nothing(clip):
    runs = pair()
    for model, _ in runs:
        model(0).backward()
    with pytest.raises(RuntimeError, match=r"clip nothing.*StableAdamW"):
        clip(runs[0][0].parameters(), 1.0)
    assert nn.utils.clip_grad_norm_(runs[0][0].parameters(), float("inf")) == 0
    for _, opt in runs:
        opt.step()
    assert_same(runs)


@pytest.mark.parametrize("bucket_bytes", [1, 2**30])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_second_backward_is_refused_and_the_first_stands(monkeypatch, bucket_bytes, reentrant):
    monkeypatch.setattr(backward, "LEAST_BUCKET_BYTES", bucket_bytes)
    runs = pair(build=lambda: Network(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)))
    for model, _ in runs:
        model(1).backward()
    with pytest.raises(RuntimeError, match=r"second backward.*accumulating"):
        runs[0][0](1).backward()
    for _, opt in runs:
        opt.step()
    assert_same(runs)


def test_dropping_gradients_that_were_applied_is_an_error():
    model, opt = pair()[0]
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"zero_grad.*StableAdamW"):
        opt.zero_grad()
    train(model, opt, [0])
    assert opt.last_step.step == 2


@pytest.mark.parametrize("as_tensor", [False, True])
def test_an_edit_between_backward_and_step_is_an_error(as_tensor):
    model, opt = pair(lr=torch.tensor(0.5) if as_tensor else 0.5)[0]
    model(0).backward()
    opt.param_groups[0]["lr"] *= 0.5
    with pytest.raises(RuntimeError, match="edit it before backward"):
        opt.step()
    train(model, opt, [0])
    assert opt.last_step[:2] == (2, 0.25)


def test_a_gradient_set_by_hand_is_applied_unless_its_weight_has_moved():
    runs = pair()
    for model, opt in runs:
        model(0).backward()
        model.never.bias.grad = torch.ones(7)
        opt.step()
    assert_same(runs)
    model, opt = runs[0]
    model(0).backward()
    model.table.weight.grad = torch.ones(13, 7)
    with pytest.raises(RuntimeError, match="parameter 0 of group 0 was given a gradient after"):
        opt.step()


def test_backward_in_eval_mode_is_refused():
    model, opt = pair(ScheduleFreeAdamW)[0]
    train(model, opt, range(2))
    opt.eval()
    before = weights(opt)
    with pytest.raises(RuntimeError, match="hold their averages"):
        model(0).backward()
    assert not any(have_moved(opt, before))


def test_a_bad_gradient_is_reported_by_step_and_leaves_no_bucket_behind():
    runs = pair()
    for model, opt in runs:
        spoil = model.layers[1][0].bias.register_hook(lambda x: x / (torch.arange(7) != 3))
        model(0).backward()
        with pytest.raises(fastopt.NonFiniteGradientError, match="parameter 4 ") as caught:
            opt.step()
        assert caught.value.applied
        opt.zero_grad()
        spoil.remove()
    assert_same(runs)
    assert_trains_alike(runs)


def test_after_a_backward_that_failed_the_optimizer_is_free_and_step_applies_the_rest():
    runs = pair()
    for model, opt in runs:
        failure = model.layers[0][0].bias.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(0).backward()
        assert opt.state_dict()["param_groups"]
        opt.step()
        opt.zero_grad()
        failure.remove()
    assert_trains_alike(runs)


def test_a_failure_just_after_a_reentrant_checkpoint_leaves_no_pass_open(monkeypatch):
    monkeypatch.setattr(backward, "LEAST_BUCKET_BYTES", 2**30)
    opt = SGD(parameters(shapes=[(3,), (3,)]), lr=0.1)
    opt.step_in_backward()
    (first, second), before = params_of(opt), weights(opt)
    x, failing = first.sin(), first.cos()
    failing.register_hook(lambda _: 1 / 0)
    loss = (failing + checkpoint(lambda x: x * second, x, use_reentrant=True)).sum()
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    with opt.accumulating():
        (x * second).sum().backward()
    assert not any(have_moved(opt, before))


def test_under_autocast():
    runs = pair(lambda params: Muon(by_axes(params)))
    for model, opt in runs:
        train(torch.autocast("cpu")(model.forward), opt, range(3))
    assert_same(runs)


@pytest.mark.slow
def test_a_compiled_model():
    runs = pair()
    for model, opt in runs:
        train(torch.compile(model, backend="aot_eager"), opt, [1] * 3)
    assert_same(runs)


class Regression(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


SAMPLES = [{"x": x, "labels": x.sum()} for x in normal((16, 4), torch.float32, 0)]


def with_transformers(model, opt, folder, clip, micro_batches):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        max_grad_norm=clip or 0,
        gradient_accumulation_steps=micro_batches,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=SAMPLES, optimizers=(opt, None)).train()


def with_lightning(model, opt, folder, clip, micro_batches):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return opt

    (module := Module()).model = model
    lightning.Trainer(
        accelerator="cpu",
        max_steps=4,
        gradient_clip_val=clip,
        accumulate_grad_batches=micro_batches,
        default_root_dir=folder,
        barebones=True,
    ).fit(module, torch.utils.data.DataLoader(SAMPLES, 2))


@pytest.mark.slow
@pytest.mark.parametrize("fit", [with_transformers, with_lightning])
def test_a_trainer_is_right_or_refused(fit, tmp_path):
    runs = pair(build=Regression, lr=0.1)
    for run in runs:
        fit(*run, tmp_path, clip=None, micro_batches=1)
    assert_same(runs)
    assert runs[0][1].last_step.step == 4
    with pytest.raises(RuntimeError, match=r"clip nothing.*StableAdamW"):
        fit(*pair(build=Regression)[0], tmp_path, clip=1.0, micro_batches=1)
    with pytest.raises(RuntimeError, match="second backward"):
        fit(*pair(build=Regression)[0], tmp_path, clip=None, micro_batches=2)


def test_handlers_and_other_threads_see_whole_steps():
    model, opt = pair()[0]
    train(model, opt, [0])
    seen = []

    def look(*_):
        seen.append({own["step"].item() for own in opt.state_dict()["state"].values()})

    thread = threading.Thread(target=look)

    def interrupt(_):
        thread.start()
        signal.raise_signal(signal.SIGINT)
        thread.join(0.05)

    model.layers[0][0].bias.register_hook(interrupt)
    before = signal.signal(signal.SIGINT, look)
    try:
        model(0).backward()
    finally:
        signal.signal(signal.SIGINT, before)
    thread.join()
    assert seen == [{2}, {2}]


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("streams", [1, 2])
def test_on_cuda(reentrant, streams):
    side = torch.cuda.Stream()

    def run(layer, x):
        own = torch.cuda.current_stream()
        stream = side if streams == 2 else own
        stream.wait_stream(own)
        with torch.cuda.stream(stream):
            x = checkpoint(layer, x, use_reentrant=reentrant)
        own.wait_stream(stream)
        return x

    runs = pair(AdamW, lambda: Network(run).cuda().bfloat16(), lr=0.01, state_dtype="int8")
    assert_trains_alike(runs)
