"""What each private name of torch is taken to do. A release of torch that changes one fails here first."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import disable_saved_tensors_hooks, get_gradient_edge, saved_tensors_hooks
from torch.optim import lr_scheduler
from torch.overrides import TorchFunctionMode

from lightning_offload.compat import torch as compat


class Functions(TorchFunctionMode):
    def __init__(self, heard=None):
        self.heard = [] if heard is None else heard

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.heard.append(self)
        return func(*args, **kwargs or {})


class Operators(compat.EagerDispatchMode):
    def __init__(self, action=lambda args: None):
        super().__init__()
        self.heard, self._action = [], action

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.heard.append(func)
        self._action(args)
        return func(*args, **kwargs or {})


class Hollow(Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(str(func))


def leaf():
    return torch.ones(3, requires_grad=True)


def under_vmap(question):
    answers = []
    torch.vmap(lambda row: answers.append(question(row)) or row)(torch.ones(2, 2))
    return answers[0]


def during_backward(question):
    answers, result = [], leaf().exp()
    result.register_hook(lambda grad: answers.append(question()))
    result.sum().backward()
    return answers[0]


def sgd():
    return torch.optim.SGD([leaf()], lr=1.0)


def test_every_name_is_tested_here_and_used_by_the_package():
    source = Path(compat.__file__)
    names = set()
    for node in ast.parse(source.read_text()).body:
        targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
        names |= {each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)}
        names |= {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else set()
    public = {name for name in names if not name.startswith("_")}
    tested = {name for path in Path(__file__).parent.glob("test_torch*.py") for name in _uses(path, r"compat\.(\w+)")}
    used = {word for path in source.parents[1].rglob("*.py") if path != source for word in _uses(path, r"\w+")}
    assert len(public) > 50
    assert public - tested == set()
    assert public - used == set()


def _uses(path, pattern):
    return re.findall(pattern, path.read_text())


def test_trees():
    tree = {"a": [1, (2.0, 3)], "b": "text"}
    assert compat.tree_leaves(tree) == [1, 2.0, 3, "text"]
    assert compat.tree_map_only(int, str, tree) == {"a": ["1", (2.0, "3")], "b": "text"}


def test_foreach_kernels():
    (norm,) = compat.foreach_norm([torch.tensor([3, 4], dtype=torch.bfloat16)], 2.0, dtype=torch.float32)
    assert (norm.item(), norm.dtype) == (5, torch.float32)
    tensors = [torch.tensor([-3.0, 1, 3])]
    compat.foreach_mul_(tensors, torch.tensor(2.0))
    compat.foreach_clamp_min_(tensors, -4)
    compat.foreach_clamp_max_(tensors, 5)
    assert tensors[0].tolist() == [-4, 2, 5]


@pytest.mark.parametrize(("context", "depth"), [(compat.no_torch_function, 0), (compat.internal, 1)])
def test_function_modes_can_be_turned_off(context, depth):
    with Functions() as mode:
        with context():
            torch.ones(1)
            assert not compat.function_modes_are_on() and compat.thread.depth == depth
        assert compat.function_modes_are_on() and not mode.heard and compat.thread.depth == 0


def test_unmarked_code_meets_modes_inside_internal_code():
    with Functions() as mode, compat.internal():
        with compat.unmarked():
            torch.ones(1)
            assert compat.thread.depth == 0
        assert len(mode.heard) == 1 and compat.thread.depth == 1


def test_dispatch_modes_are_seen_and_can_be_turned_off():
    assert not compat.in_dispatch_mode()
    with Operators() as mode:
        assert compat.in_dispatch_mode()
        with compat.no_torch_dispatch():
            torch.zeros(1)
        torch.ones(1)
    assert mode.heard == [torch.ops.aten.ones.default] and isinstance(mode, compat.TorchDispatchMode)


def test_plain_torch_undoes_what_the_user_has_turned_on_and_puts_it_back():
    weight = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), Functions() as functions, Operators() as operators:
        with compat.plain_torch():
            product, depth = weight @ weight, compat.thread.depth
        assert not functions.heard and not operators.heard and depth == 1
        usual = weight @ weight
    assert (product.dtype, product.requires_grad) == (torch.float32, False)
    assert (usual.dtype, usual.requires_grad) == (torch.bfloat16, True)
    with torch.inference_mode():
        with compat.plain_torch():
            assert not torch.ones(1).is_inference() and not (weight * 2).requires_grad
        assert torch.ones(1).is_inference() and not torch.is_grad_enabled()
    assert under_vmap(lambda row: _plainly(torch.rand, 1)).shape == (1,)  # vmap refuses random numbers.


def _plainly(function, *args):
    with compat.plain_torch():
        return function(*args)


def test_plain_torch_keeps_the_version_counter_inside_a_dispatch_mode():
    tensor, detached = torch.ones(1), []
    with Operators(lambda args: detached.append(_plainly(args[0].detach))):
        tensor.exp()
    tensor.add_(1)
    assert compat.version(detached[0]) == compat.version(tensor) == 1


def test_transforms():
    def outside(row):
        with compat.outside_transforms():
            return compat.in_transform()

    assert under_vmap(lambda row: compat.in_transform()) and not compat.in_transform() and not under_vmap(outside)
    assert under_vmap(compat.is_transformed) and not compat.is_transformed(leaf())


@pytest.mark.filterwarnings("ignore")
def test_tracing():
    answers = []
    torch.jit.trace(lambda x: answers.append(compat.is_traced()) or x + 1, torch.ones(1), check_trace=False)
    with forward_ad.dual_level():
        assert compat.is_traced()
    assert answers == [True] and under_vmap(lambda row: compat.is_traced()) and not compat.is_traced()


def test_a_function_mode_is_switched_wherever_it_stands():
    heard = []
    ours, users = Functions(heard), Functions(heard)
    for _ in range(2):
        compat.switch_function_mode(ours, True)
    with users:
        torch.ones(1)
        compat.switch_function_mode(ours, False)
        torch.ones(1)
    torch.ones(1)
    assert heard == [users, ours, users]


@pytest.mark.slow
def test_the_compiler_is_noticed_and_kept_out():
    graphs = []

    def backend(graph, inputs):
        graphs.append(([node.target for node in graph.graph.nodes], compat.is_being_compiled()))
        return graph

    @compat.never_compiled
    def hidden(x):
        return torch.cos(x), compat.compiler_is_watching()

    def function(x):
        return *hidden(torch.sin(x)), compat.compiler_is_watching()

    with Operators():
        _, inside_hidden, outside_it = torch.compile(function, backend=backend)(torch.ones(1))
    targets = [target for each, _ in graphs for target in each]
    assert torch.sin in targets and torch.cos not in targets and graphs[0][1]
    assert (inside_hidden, outside_it) == (False, True)
    assert not compat.compiler_is_watching() and not compat.is_being_compiled()


def test_operator_schema():
    assert compat.operator_schema(torch.ops.aten.add_.Tensor).is_mutable
    assert not compat.operator_schema(torch.ops.aten.add.Tensor).is_mutable
    assert compat.operator_schema(torch.add) is None


def test_a_profiler_range_shows_in_a_profile_and_to_no_mode():
    profile = torch.autograd.profiler.profile()
    with compat.profiler_range("began earlier"):
        profile.__enter__()
    with Operators() as mode, compat.profiler_range("ours"):
        pass
    profile.__exit__(None, None, None)
    assert "ours" in [event.name for event in profile.function_events] and not mode.heard


def test_identities_of_tensors_and_storages():
    tensor = torch.ones(4)
    view = tensor[1:]
    assert Tensor.__mro__[1:] == (compat.TensorBase, object)
    assert compat.base_of(view) is tensor and compat.base_of(tensor) is None
    assert compat.storage_id(view) == compat.id_of_storage(tensor.untyped_storage()) != compat.storage_id(leaf())
    view.add_(1)
    assert compat.version(tensor) == compat.version_if_counted(tensor) == 1
    with torch.inference_mode():
        assert compat.version_if_counted(torch.ones(1).add_(1)) == 0


def test_wrappers_are_those_that_can_be_flattened():
    class Wrapper(Hollow):
        __tensor_flatten__ = __tensor_unflatten__ = None

    assert compat.is_wrapper(Tensor._make_wrapper_subclass(Wrapper, (1,)))
    assert not compat.is_wrapper(Tensor._make_wrapper_subclass(Hollow, (1,))) and not compat.is_wrapper(leaf())


@pytest.mark.filterwarnings("ignore")
def test_owning_memory():
    assert compat.owns_memory(leaf())
    assert not compat.owns_memory(torch.ones(2).to_sparse()) and not under_vmap(compat.owns_memory)
    assert not compat.owns_memory(torch._efficientzerotensor(2))


@pytest.mark.parametrize(
    "alias",
    [Tensor.detach, Tensor.numpy, lambda t: t.data, lambda t: t[1:], lambda t: t.untyped_storage()[4:]],
    ids=["detached", "array", "data", "view", "slice_of_storage"],
)
def test_every_alias_counts_as_a_user_of_the_storage(alias):
    tensor = torch.zeros(4)
    storage = tensor.untyped_storage()
    held = alias(tensor)
    assert compat.storage_users(storage) == 2
    del held
    assert compat.storage_users(storage) == 1
    del tensor
    assert compat.storage_users(storage) == 0


def test_autograds_node_counts_as_a_user_of_the_tensor():
    tensor = leaf()
    assert compat.tensor_users(tensor) == 0
    edge = get_gradient_edge(tensor)
    assert compat.tensor_users(tensor) == 1
    del edge
    assert compat.tensor_users(tensor) == 0


def test_swapping_memory_takes_aliases_along():
    assert compat.CAN_SWAP_MEMORY or torch.__version__ < "2.12"
    if compat.CAN_SWAP_MEMORY:
        first, second = torch.zeros(3), torch.ones(3)
        view = first[1:]
        compat.swap_memory(first.untyped_storage(), second.untyped_storage())
        assert view.tolist() == [1, 1] and second.tolist() == [0, 0, 0]


def test_swapping_contents_leaves_the_python_objects():
    first, second = torch.zeros(2), torch.ones(3)
    first.label = "first"
    compat.swap_contents(first, second)
    assert (first.tolist(), first.label, second.tolist()) == ([1, 1, 1], "first", [0, 0])


@pytest.mark.filterwarnings("ignore")
def test_sparse_parts_are_not_coalesced():
    indices, values = compat.sparse_parts(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,)))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])


def test_the_mark_of_a_parameter():
    class Custom(Tensor):
        pass

    tensor = torch.ones(1).as_subclass(Custom)
    assert compat.is_marked_as_parameter(vars(nn.Parameter(tensor)))
    assert not compat.is_marked_as_parameter(vars(tensor))


def test_a_tensor_without_memory_hears_of_sizes_and_has_no_address():
    tensor = compat.without_memory(Hollow, torch.empty(2, 3, dtype=torch.float16, device="meta"), torch.device("cpu"))
    assert (type(tensor), tensor.dtype, tensor.device.type) == (Hollow, torch.float16, "cpu")
    with pytest.raises(LookupError, match="size|dim"):
        tensor.size()
    with pytest.raises((RuntimeError, LookupError)):
        tensor.data_ptr()


def test_where_backward_is():
    assert during_backward(compat.in_backward) and not compat.in_backward()
    assert during_backward(compat.current_node).name() == "ExpBackward0" and compat.current_node() is None


@pytest.mark.parametrize("retain", [False, True])
def test_whether_a_backward_retains_its_graph(retain):
    seen, loss = [], torch.ones((), requires_grad=True) * 2
    loss.register_hook(lambda _: seen.append(compat.backward_retains_graph()))
    loss.backward(retain_graph=retain)
    assert seen == [retain]


def test_a_callback_runs_at_the_end_of_backward():
    tensor, seen = leaf(), []
    result = tensor * 2
    result.register_hook(lambda grad: compat.at_end_of_backward(lambda: seen.append(tensor.grad.tolist())))
    result.sum().backward()
    assert seen == [[2, 2, 2]]


def test_custom_functions():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.inside = compat.in_custom_forward()
            return 2 * x

    node = Double.apply(leaf()).grad_fn
    assert compat.custom_function_of(node) is Double and compat.custom_function_of(leaf().exp().grad_fn) is None
    with torch.no_grad():
        assert node.inside and not compat.in_custom_forward()


@pytest.mark.parametrize(("way", "expected"), [("backward", True), ("other_inputs", False), ("grad", False)])
def test_whether_a_backward_accumulates(way, expected):
    tensor, other, answers = leaf(), leaf(), []
    loss, node = (tensor * other).sum(), get_gradient_edge(tensor).node
    loss.register_hook(lambda grad: answers.append(compat.will_accumulate(node)))
    if way == "grad":
        torch.autograd.grad(loss, tensor)
    else:
        loss.backward(inputs=[other] if way == "other_inputs" else None)
    assert answers == [expected] == [tensor.grad is not None]


@pytest.mark.parametrize("hurried", [False, True])
def test_later_nodes_run_first_unless_one_is_given_priority(hurried):
    number, order = compat.next_sequence_number(), []
    early, late = leaf().exp(), leaf().sin()
    assert [compat.sequence_number(each.grad_fn) for each in (early, late)] == [number, number + 1]
    early.register_hook(lambda grad: order.append("early"))
    late.register_hook(lambda grad: order.append("late"))
    if hurried:
        compat.run_when_ready(early.grad_fn)
    (early + late).sum().backward()
    assert order[0] == ("early" if hurried else "late")


def test_gradient_hooks():
    tensor = leaf()
    assert [getattr(tensor, name) for name in compat.GRADIENT_HOOKS] == [None, None]
    tensor.register_hook(abs)
    tensor.register_post_accumulate_grad_hook(print)
    assert [*compat.incoming_hooks(tensor).values(), *compat.accumulated_hooks(tensor).values()] == [abs, print]


def test_saved_tensor_hooks():
    assert compat.saved_tensor_hooks_are_allowed() and compat.top_saved_tensor_hooks() is None
    with saved_tensors_hooks(min, max), saved_tensors_hooks(abs, print):
        assert compat.top_saved_tensor_hooks() == (abs, print)
    with disable_saved_tensors_hooks("not here"):
        assert not compat.saved_tensor_hooks_are_allowed()


def test_a_modules_registries_are_the_live_ones():
    module, param, buffer, child = nn.Module(), nn.Parameter(leaf()), torch.ones(1), nn.ReLU()
    compat.parameters_of(module)["weight"] = param
    compat.buffers_of(module)["table"] = buffer
    compat.children_of(module)["inner"] = child
    assert list(module.state_dict()) == ["weight", "table"] and list(module.children()) == [child]
    compat.apply_to_tensors(module, Tensor.double)
    assert module.weight is param and param.dtype == module.table.dtype == torch.float64


def test_a_custom_call_runs_in_place_of_hooks_and_forward():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    assert compat.custom_call(module) is None
    compat.set_custom_call(module, str)
    assert module(1) == "1" and compat.custom_call(module) is str and compat.call_with_hooks(module)(1) == 2
    compat.set_custom_call(module, None)
    assert module(1) == 2


@pytest.mark.slow
def test_compiled_modules():
    module = nn.ReLU()
    assert compat.compiled_child(torch.compile(module, backend="eager")) is module
    assert compat.compiled_child(module) is None
    module.compile(backend="eager")
    assert compat.custom_call(module) is not None


@pytest.mark.slow
def test_a_module_that_may_not_be_inlined_gets_its_custom_call_in_compiled_code():
    module, x = nn.ReLU(), torch.ones(1)
    before = {name: repr(value) for name, value in vars(module).items()}
    compat.set_custom_call(module, compat.never_compiled(lambda x: x + 1))
    compat.prevent_inlining(module, True)
    assert torch.compile(lambda x: module(x), backend="eager")(x) == 2
    compat.prevent_inlining(module, False)
    compat.set_custom_call(module, None)
    assert {name: repr(value) for name, value in vars(module).items()} == before


def test_step_hooks_are_put_innermost():
    optimizer, order = sgd(), []
    optimizer.register_step_post_hook(lambda *args: order.append("user's after"))
    before = optimizer.register_step_pre_hook(lambda *args: order.append("before"))
    after = optimizer.register_step_post_hook(lambda *args: order.append("after"))
    optimizer.register_step_pre_hook(lambda *args: order.append("user's before"))
    compat.put_step_hooks_innermost(optimizer, before.id, after.id)
    optimizer.step()
    assert order == ["user's before", "before", "after", "user's after"]


def test_an_optimizer_can_do_without_its_step_hooks():
    optimizer, calls = sgd(), []
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda *args: calls.append(args))
    vars(optimizer).update(compat.without_step_hooks(vars(optimizer)))
    optimizer.step()
    assert not calls


def test_a_scaler_unscales_through_one_method():
    scaler, optimizer, calls = torch.amp.GradScaler("cpu", init_scale=4), sgd(), []
    scaler.scale(torch.ones(()))
    setattr(scaler, compat.UNSCALE_METHOD, lambda *args: calls.append(args))
    scaler.unscale_(optimizer)
    assert calls == [(optimizer, 0.25, 0, False)] and compat.scale_on_device(scaler) == 4


def test_the_parts_and_rates_of_schedulers():
    optimizer = sgd()
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    for whole in (lr_scheduler.ChainedScheduler(parts), lr_scheduler.SequentialLR(optimizer, parts, [2])):
        assert list(compat.inner_schedulers(whole)) == parts
        setattr(whole, compat.LAST_RATES, [7.0])
        assert whole.get_last_lr() == [7.0]
    assert not compat.inner_schedulers(parts[0])


def test_apply_untransformed_records_the_function():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    tensor = torch.ones(1, requires_grad=True)
    result = compat.apply_untransformed(Double)(tensor)
    assert compat.custom_function_of(result.grad_fn) is Double and torch.autograd.grad(result, tensor)[0] == 2


@pytest.mark.slow
def test_is_compiled_function():
    node = torch.compile(lambda x: x.exp(), backend="aot_eager")(leaf()).grad_fn
    assert compat.is_compiled_function(compat.custom_function_of(node))
    assert not compat.is_compiled_function(torch.autograd.Function)


def test_a_backward_inside_another_has_an_id_of_its_own():
    ids, (outer, inner) = [], (torch.ones(1, requires_grad=True) for _ in range(2))
    inner.register_hook(lambda _: ids.append(compat.backward_id()))
    outer.register_hook(lambda _: inner.backward() or ids.append(compat.backward_id()))
    outer.backward()
    assert len({*ids, compat.backward_id()}) == 3


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_has_backward_hooks(kind):
    module = nn.Linear(1, 1)
    for register in (getattr(module, f"register_{kind}"), getattr(nn.modules.module, f"register_module_{kind}")):
        assert not compat.has_backward_hooks(module)
        with mock.patch.object(nn.modules.module, "_global_is_full_backward_hook", None), register(print):
            assert compat.has_backward_hooks(module)
