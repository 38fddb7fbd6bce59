"""`averaged()`, and the `train()` and `eval()` of a schedule-free optimizer."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from table import each
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_cases import assert_same_bits, feed, parameters, params_of, run, through_a_file

import fastopt
from fastopt.torch import ASGD, Adam, AdamW, ScheduleFreeAdamW

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
AVERAGING = {
    "schedule-free": (ScheduleFreeAdamW, torch.float32, {"lr": 0.1}),
    "schedule-free bfloat16": (
        ScheduleFreeAdamW,
        torch.bfloat16,
        {"lr": 0.1, "state_dtype": "int8"},
    ),
    "schedule-free complex": (ScheduleFreeAdamW, torch.complex64, {"lr": 0.1}),
    "ema": (AdamW, torch.float16, {"lr": 0.1, "ema_decay": 0.9}),
    "ASGD": (ASGD, torch.float64, {"lr": 0.1, "t0": 0}),
}


def build(case, device="cpu"):
    cls, dtype, options = case
    return cls(parameters(dtype, device=device), **options)


def values(opt):
    return [param.detach().clone() for param in params_of(opt)]


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def reals(tensors):
    return [torch.view_as_real(x.detach()) if x.is_complex() else x.detach() for x in tensors]


@each_device
@each("case", AVERAGING)
def test_a_block_has_the_cores_averages_and_leaves_no_trace(case, device):
    opt, undisturbed = build(case, device), build(case, device)
    twins = reals(values(opt))
    core = getattr(fastopt, case[0].__name__)(twins, **case[2])
    for step in range(4):
        run(opt, undisturbed, steps=[step])
        core.step(reals(x.grad for x in params_of(opt)))
        with opt.averaged(), opt.averaged(), core.averaged():
            assert_equal(reals(values(opt)), twins)
    with pytest.raises(KeyError), opt.averaged():
        assert not torch.equal(values(opt)[0], values(undisturbed)[0])
        raise KeyError
    assert_same_bits(opt, undisturbed)


def test_a_block_needs_an_average_and_allows_no_step():
    with pytest.raises(ValueError, match="no average"), Adam(parameters()).averaged():
        pass
    opt = build(AVERAGING["ema"])
    with opt.averaged(), pytest.raises(RuntimeError, match="inside averaged"):
        run(opt, steps=[0])


@pytest.mark.parametrize("name", ["ema", "ASGD"])
def test_eval_leaves_other_rules_alone(name):
    opt, undisturbed = build(AVERAGING[name]), build(AVERAGING[name])
    for step in range(3):
        opt.eval()
        run(opt, undisturbed, steps=[step])
    opt.eval()
    assert_same_bits(opt, undisturbed)


def test_the_modes_follow_schedulefree():
    from schedulefree import AdamWScheduleFree

    options = {"lr": 0.1, "weight_decay": 0.1, "warmup_steps": 2}
    pair = [cls(parameters(), **options) for cls in (ScheduleFreeAdamW, AdamWScheduleFree)]
    for step in range(5):
        for opt in pair:
            opt.train(), opt.train()
            run(opt, steps=[step])
            opt.eval(), opt.eval()
        torch.testing.assert_close(*map(values, pair))


def test_eval_mode_refuses_a_step_and_an_old_graph():
    opt = build(AVERAGING["schedule-free"])
    run(opt, steps=range(2))
    before, loss = copy.deepcopy(opt), params_of(opt)[0].square().sum()
    opt.eval()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match=r"call opt\.train\(\)"):
        opt.step()
    averages = values(opt)
    with opt.averaged():
        assert_equal(values(opt), averages)
    assert_equal(values(opt), averages)
    twin = copy.deepcopy(opt)
    for each_one in (opt, twin):
        each_one.train()
        assert_same_bits(each_one, before)


def test_eval_acts_only_on_the_schedule_free_group():
    groups = [{"params": parameters()}, {"params": parameters(), "rule": "ScheduleFreeAdamW"}]
    opt = AdamW(groups, ema_decay=0.5)
    run(opt, steps=range(3))
    before = values(opt)
    opt.eval()
    assert_equal(values(opt)[:5], before[:5])
    z = opt.state[groups[1]["params"][0]]["z"]
    torch.testing.assert_close(values(opt)[5], (before[5] - 0.1 * z) / 0.9)


@each("case", AVERAGING)
@pytest.mark.parametrize("saved_in", ["train", "eval"])
@pytest.mark.parametrize("model_first", [False, True])
def test_a_checkpoint_from_either_mode_continues_bit_for_bit(case, saved_in, model_first):
    opt, resumed = build(case), build(case)
    model, fresh = (torch.nn.ParameterList(params_of(x)) for x in (opt, resumed))
    run(opt, resumed, steps=range(3))
    run(resumed, steps=[9])
    resumed.eval()  # the load decides the mode
    saved = through_a_file([model.state_dict(), opt.state_dict()])
    if saved_in == "eval":
        with opt.averaged():
            saved = through_a_file([model.state_dict(), opt.state_dict()])
    for target, own in [*zip((fresh, resumed), saved, strict=True)][:: 1 if model_first else -1]:
        target.load_state_dict(own)
    if saved_in == "eval":
        with pytest.raises(RuntimeError, match=r"call opt\.train\(\)"):
            resumed.step()
        resumed.train()
    run(opt, resumed, steps=range(3, 5))
    assert_same_bits(opt, resumed)


def test_saved_training_weights_of_another_shape_are_refused():
    opt = build(AVERAGING["schedule-free"])
    run(opt, steps=range(2))
    with opt.averaged():
        saved = through_a_file(opt.state_dict())
    before, saved["state"][2]["train_weights"] = copy.deepcopy(opt), torch.zeros(1)
    with pytest.raises(ValueError, match="train_weights of parameter 2"):
        opt.load_state_dict(saved)
    assert_same_bits(opt, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_from_eval_mode_resumes(tmp_path):
    opt, resumed = (build(AVERAGING["schedule-free"]) for _ in range(2))
    model, fresh = (torch.nn.ParameterList(params_of(x)) for x in (opt, resumed))
    run(opt, steps=range(3))
    opt.eval()
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair), strict=True))
        for pair in ((model, opt), (fresh, resumed))
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(fresh, resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    opt.train(), resumed.train()
    run(opt, resumed, steps=range(3, 5))
    torch.testing.assert_close(values(resumed), values(opt))


def test_a_distributed_checkpoint_that_could_not_resume_is_refused():
    opt = build(AVERAGING["ema"])
    run(opt, steps=range(2))
    with opt.averaged(), pytest.raises(RuntimeError, match=r"outside averaged\(\)"):
        get_state_dict(torch.nn.ParameterList(params_of(opt)), opt)


def test_z_starts_from_the_weights_that_the_first_applied_step_finds():
    late, plain = (ScheduleFreeAdamW(parameters(), on_nonfinite="skip") for _ in range(2))
    feed(late, 0)[0].grad.fill_(torch.nan)
    late.step()
    for param in (*params_of(late), *params_of(plain)):
        param.data.add_(5)
    run(late, plain, steps=range(3))
    assert_same_bits(late, plain)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x).squeeze(-1) - labels).square().mean()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["schedule-free", "ema"])
def test_a_trainer_evaluates_saves_and_resumes(name, tmp_path):
    from transformers import Trainer, TrainingArguments

    cls, _, options = AVERAGING[name]
    inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(1))
    data = [{"x": x, "labels": x.sum()} for x in inputs]

    def train(folder, eval_strategy, checkpoint=None):
        arguments = TrainingArguments(
            tmp_path / folder,
            max_steps=8,
            per_device_train_batch_size=4,
            lr_scheduler_type="constant",
            eval_strategy=eval_strategy,
            eval_steps=2,  # so step 3 is saved in train mode, and step 6 in eval mode
            save_steps=3,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(
            Regression(),
            arguments,
            train_dataset=data,
            eval_dataset=data,
            optimizer_cls_and_kwargs=(cls, options),
        )
        trainer.train(checkpoint and str(tmp_path / "whole" / checkpoint))
        loss = trainer.evaluate()["eval_loss"]
        evaluated = values(trainer.optimizer)
        trainer.optimizer.train()
        return loss, evaluated, values(trainer.optimizer)

    whole = train("whole", "steps")
    assert torch.equal(whole[1][0], whole[2][0]) == (name == "ema")
    assert_equal(train("unevaluated", "no"), whole)
    for checkpoint in ("checkpoint-3", "checkpoint-6"):
        assert_equal(train("resumed", "steps", checkpoint), whole)
