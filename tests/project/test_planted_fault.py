"""The example of a watch names the step and the layer of the fault that it plants."""

import pytest
from PIL import Image

from support import tensorboard
from support.waiting import ROOT, run_python


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_names_both(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    out, err = run_python(ROOT / "examples/planted_fault.py", **hidden)
    spike, _, command = out.splitlines()
    assert "--logdir runs/planted_fault --samples_per_plugin" in command
    assert spike.startswith("step 80: ") and spike.endswith(" from blocks.2.mlp.down.weight")
    assert "the gradient of 'blocks.2.mlp.down.weight' contains nan at step 150" in err
    (logged,) = tensorboard.accumulate("runs/planted_fault").Images("heatmap/grad_norm")[-1:]
    with Image.open("heatmap.png") as saved:
        assert (logged.step, logged.width, logged.height) == (159, *saved.size)
