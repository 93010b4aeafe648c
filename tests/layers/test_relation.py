import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, random_boxes

from benchmarks import authors
from relation_rcnn import InputError
from relation_rcnn.layers import RelationModule


def trained(dim=32, heads=4, seed=0, **options):
    torch.manual_seed(seed)
    module = RelationModule(dim, heads, 8, **options).double()
    for parameter in module.parameters():
        parameter.data.normal_(std=0.2)
    return module


def test_matches_the_authors_output():
    data = np.load(ROOT / "tests/reference/relation_module.npz")
    data = {key: torch.from_numpy(value) for key, value in data.items()}
    module = RelationModule(64, num_relations=4, key_dim=8)
    module.load_state_dict({key: value for key, value in data.items() if "." in key})
    output = module(data["features"], data["boxes"])
    torch.testing.assert_close(output, data["output"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("count, heads", [(1, 4), (2, 1), (37, 32), (400, 4)])
def test_tiled_form_equals_the_plain_formula_with_its_gradients(count, heads):
    module, boxes = trained(heads=heads, seed=count), random_boxes(count, count).double()
    features = torch.randn(count, 32, dtype=torch.double, requires_grad=True)
    outputs = (
        module(features, boxes),
        authors.relation(module, features, authors.pair_embedding(boxes)),
    )
    torch.testing.assert_close(*outputs)
    inputs = [features, *module.parameters()]
    fast, plain = (torch.autograd.grad(out.square().sum(), inputs) for out in outputs)
    torch.testing.assert_close(fast, plain, atol=1e-6, rtol=1e-6)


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
    torch.testing.assert_close(module(features, boxes, 8)[:8], module(features[:8], boxes[:8]))


def test_attention_gives_the_weights_that_forward_uses():
    module, boxes, features = trained(), random_boxes(12).double(), torch.randn(12, 32).double()
    rows = torch.tensor([7, 2])
    values = module.value(features).view(12, 4, 8).transpose(0, 1)
    gathered = (module.attention(features, boxes, rows) @ values).transpose(0, 1).flatten(1)
    torch.testing.assert_close(features[rows] + gathered, module(features, boxes)[rows])


def test_training_keeps_nothing_for_each_pair():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        trained()(torch.randn(600, 32).double(), random_boxes(600).double())
    assert max(saved) < 600 * 600 / 10 and sum(saved) < 600 * 600 * 2


def test_has_no_graph_break():
    module, args = trained().float(), (torch.randn(50, 32), random_boxes(50))
    with torch.no_grad():
        whole = torch.compile(module, backend="eager", fullgraph=True)
        torch.testing.assert_close(whole(*args), module(*args))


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
