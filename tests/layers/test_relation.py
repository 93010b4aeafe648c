import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, assert_near, random_boxes

from relation_rcnn import InputError
from relation_rcnn.layers import RelationModule
from relation_rcnn.layers.geometry import init_local
from relation_rcnn.layers.tiled.factors import BoxPairs


def trained(dim=32, heads=4, seed=0, **options):
    torch.manual_seed(seed)
    module = RelationModule(dim, heads, 8, **options).double()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.2)
    return module


def plainly(module, *inputs):
    """The equations as they are written, with the same parameters."""
    twin = copy.copy(module)
    twin.tiled = False
    return twin(*inputs)


@pytest.mark.parametrize("tiled", [False, True])
def test_matches_the_authors_output(tiled):
    data = np.load(ROOT / "tests/reference/relation_module.npz")
    data = {key: torch.from_numpy(value) for key, value in data.items()}
    module = RelationModule(64, num_relations=4, key_dim=8, tiled=tiled)
    module.load_state_dict({key: value for key, value in data.items() if "." in key})
    output = module(data["features"], data["boxes"])
    torch.testing.assert_close(output, data["output"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("count, heads", [(1, 4), (2, 1), (37, 32), (400, 4)])
def test_tiled_form_equals_the_plain_formula_with_its_gradients(count, heads):
    module, boxes = trained(heads=heads, seed=count), random_boxes(count, count).double()
    features = torch.randn(count, 32, dtype=torch.double, requires_grad=True)
    outputs = (
        module(features, boxes),
        plainly(module, features, boxes),
    )
    torch.testing.assert_close(*outputs)
    inputs = [features, *module.parameters()]
    fast, plain = (torch.autograd.grad(out.square().sum(), inputs) for out in outputs)
    torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("precision, tolerance", [(None, 5e-3), (torch.bfloat16, 0.05)])
def test_full_size_products_equal_the_plain_formula_with_its_gradients(
    precision, tolerance, kernels
):
    torch.manual_seed(0)
    module, boxes = RelationModule(1024), random_boxes(333)
    module.value.weight.data.normal_(std=0.03)
    init_local(module.geometry)  # as in a trained head, many pairs are near the clamp or under it
    features = (torch.randn(333, 1024) + 2 * torch.randn(1024)).requires_grad_()
    direction = torch.randn(333, 1024)
    with torch.autocast("cpu", enabled=precision is not None):
        fast = module(features, boxes)
        with torch.no_grad():
            inferred = module(features, boxes)
    plain = plainly(module, features, boxes)
    inputs = [features, module.geometry.bias, *(layer.weight for layer in module.children())]
    results = [(y - features, *torch.autograd.grad(y, inputs, direction)) for y in (fast, plain)]
    for found, expected in [*zip(*results), (inferred - features, plain - features)]:
        assert_near(found, expected, tolerance)


@pytest.mark.parametrize("geometry", ["relative", "none"])
def test_a_batch_with_an_attention_mask_equals_its_groups_with_its_gradients(geometry):
    module, boxes = trained(geometry=geometry), random_boxes(600).double().view(3, 200, 4)
    features, group = torch.randn(3, 200, 32).double(), torch.arange(600).view(3, 200) // 50
    mask = group[..., None] != group[:, None]
    together = module(features, boxes, mask).flatten(0, 1)
    torch.testing.assert_close(together, plainly(module, features, boxes, mask).flatten(0, 1))
    alone = torch.cat([*map(module, features.view(12, 50, 32), boxes.view(12, 50, 4))])
    torch.testing.assert_close(together, alone)
    parameters = list(module.parameters())
    gradients = (torch.autograd.grad(y.square().sum(), parameters) for y in (together, alone))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("types", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_boxes_need_not_have_the_features_type(types):
    module, boxes, features = trained(), random_boxes(9).double(), torch.randn(9, 32).double()
    expected = module(features, boxes)
    assert_near(module.to(types[0])(features.to(types[0]), boxes.to(types[1])), expected, 1e-3)


def test_modules_that_share_their_pairs_give_what_they_give_alone():
    boxes, features = random_boxes(30).double(), torch.randn(30, 32).double()
    pairs = BoxPairs(boxes)
    for module in (trained(seed=1), trained(seed=2), trained(seed=3, geometry_dim=16)):
        torch.testing.assert_close(module(features, pairs), module(features, boxes))


@pytest.mark.parametrize("geometry", ["relative", "unary", "none"])
def test_gradients_match_finite_differences(geometry):
    module, boxes = trained(8, 2, geometry=geometry, geometry_dim=16), random_boxes(4).double()
    names, values = zip(*module.named_parameters())

    def call(features, *values):
        return torch.func.functional_call(module, dict(zip(names, values)), (features, boxes))

    features = torch.randn(4, 8, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(call, (features, *values), fast_mode=True)


@pytest.mark.parametrize("geometry, moves", [("relative", False), ("unary", True), ("none", False)])
def test_only_unary_geometry_sees_a_shift_and_zoom(geometry, moves):
    module, boxes = trained(geometry=geometry), random_boxes(20).double()
    features = torch.randn(20, 32).double()
    assert torch.allclose(module(features, boxes), module(features, boxes * 3 + 50)) != moves


def test_a_new_module_is_the_identity():
    features = torch.randn(9, 32)
    assert torch.equal(RelationModule(32)(features, random_boxes(9)), features)


def test_objects_after_the_keys_are_not_attended_to():
    module, boxes, features = trained(), random_boxes(12).double(), torch.randn(12, 32).double()
    torch.testing.assert_close(
        module(features, BoxPairs(boxes, 8))[:8], module(features[:8], boxes[:8])
    )


def test_attention_gives_the_weights_that_forward_uses():
    module, boxes, features = trained(), random_boxes(12).double(), torch.randn(12, 32).double()
    rows = torch.tensor([7, 2])
    values = module.value(features).view(12, 4, 8).transpose(0, 1)
    gathered = (module.attention(features, boxes, rows) @ values).transpose(0, 1).flatten(1)
    outputs = features[rows] + gathered, module(features, boxes)[rows]
    torch.testing.assert_close(*outputs)
    gradients = (torch.autograd.grad(y.square().sum(), module.geometry.weight) for y in outputs)
    torch.testing.assert_close(*gradients)


def test_what_training_keeps_grows_with_the_objects_and_not_the_pairs():
    def kept(count):
        module, features = trained(), torch.randn(count, 32).double()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            output = module(features, random_boxes(count).double())
        assert output.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.function_events)

    assert 0 < kept(800) <= 2.1 * kept(400)


def test_has_no_graph_break():
    module, args = trained().float(), (torch.randn(50, 32), random_boxes(50))
    whole = torch.compile(module, backend="eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(whole(*args), module(*args))
    parameters = list(module.parameters())
    gradients = (torch.autograd.grad(f(*args).square().sum(), parameters) for f in (whole, module))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_each_feature_needs_a_box():
    with pytest.raises(InputError, match="one box each"):
        RelationModule(32)(torch.randn(9, 32), random_boxes(1))


def test_a_second_derivative_is_refused():
    features = torch.randn(9, 32).double().requires_grad_()
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(trained()(features, random_boxes(9)).sum(), features, create_graph=True)


@pytest.mark.parametrize("options", [{"num_relations": 5}, {"geometry": "x"}, {"geometry_dim": 12}])
def test_impossible_settings_name_their_key(options):
    with pytest.raises(InputError, match=next(iter(options)).upper()):
        RelationModule(32, **options)


def test_layers_work_without_detectron2_and_the_rest_says_how_to_get_it():
    code = (
        "import sys; sys.modules['detectron2'] = None\n"
        "from relation_rcnn.layers import RelationModule; print('layers')\n"
        "from relation_rcnn import Detector"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "layers" in result.stdout and "conda-forge detectron2" in result.stderr
