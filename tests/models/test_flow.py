import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.optical_flow import raft_large, raft_small

from coseg_torch.models import raft
from coseg_torch.models.flow import DisFlowEstimator, RaftFlowEstimator, refine_flow


def make_texture(seed, size=(192, 128), max_value=255):
    return torch.from_numpy(cv2.resize(np.random.default_rng(seed).integers(0, max_value, (24, 32, 3), np.uint8), size))


def make_pan(frame_count, size=(192, 128)):
    return torch.stack([make_texture(0, size).roll((2 * step, -3 * step), (0, 1)) for step in range(frame_count)])


@pytest.fixture
def pretrained_directory(shared_directory, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(shared_directory / "weights/raft_small.safetensors")
    return tmp_path


def save_random_weights(directory, build_model=raft_small):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        state = {
            name: values / 2 if values.ndim == 4 else values.clone()
            for name, values in build_model().state_dict().items()
        }
    save_file(state, directory / "model.safetensors")
    return directory


def assert_recovers_shifts(flow, device):
    images = make_pan(4).to(device)
    actual = flow(images, [3, 1, 1], [2, 2, 3])[:, 20:-20, 20:-20].flatten(1, 2).median(1).values
    np.testing.assert_allclose(actual.cpu(), [(3, -2), (-3, 2), (-6, 4)], atol=0.3)
    assert flow(images, [], []).shape == (0, 128, 192, 2)


def test_dis_recovers_shifts(device):
    assert_recovers_shifts(DisFlowEstimator(), device)


def test_raft_recovers_shifts(pretrained_directory, device):
    assert_recovers_shifts(RaftFlowEstimator(pretrained_directory, device), device)


def test_raft_in_half_precision_is_close(tmp_path, monkeypatch):
    monkeypatch.setattr(raft, "_UPDATE_COUNT", 2)
    monkeypatch.setattr(raft, "_MIN_IMAGE_SIZE", 64)  # a CPU may have to emulate the type
    actual = []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(raft, "get_half_dtype", lambda device, dtype=dtype: dtype)
        network = raft.RaftNetwork(save_random_weights(tmp_path), torch.device("cpu"), large=False)
        features, context = network.encode(make_pan(2, (64, 64)))
        actual.append(network.predict_flow(*features.chunk(2), context[:1]))
    assert actual[1].dtype == torch.float32 and 0 < (actual[1] - actual[0]).norm() < 0.05 * actual[0].norm()


@pytest.mark.parametrize("weights", ["pretrained", "small", "large"])
def test_raft_matches_torchvision(weights, request, tmp_path, monkeypatch):
    build_model = raft_large if weights == "large" else raft_small
    directory = (
        request.getfixturevalue("pretrained_directory")
        if weights == "pretrained"
        else save_random_weights(tmp_path, build_model)
    )
    monkeypatch.setattr(raft, "get_half_dtype", lambda device: torch.float32)
    images, reference = make_pan(2, (152, 136)), build_model().eval()  # odd numbers of cells, which pooling rounds down
    reference.load_state_dict(load_file(directory / "model.safetensors"))
    with torch.inference_mode():
        expected = reference(*(images.permute(0, 3, 1, 2) / 127.5 - 1).chunk(2), num_flow_updates=8)[-1]
        network = raft.RaftNetwork(directory, torch.device("cpu"), weights == "large")
        features, context = network.encode(images)
        assert expected.abs().mean() > 0.1
        torch.testing.assert_close(network.predict_flow(*features.chunk(2), context[:1]), expected, atol=2e-3, rtol=0)


def test_raft_encodes_each_frame_once_and_avoids_the_cudnn_sampler(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # a dispatch mode is thread-local
    flow, batch_sizes, align_corners = RaftFlowEstimator(save_random_weights(tmp_path), torch.device("cpu")), [], []
    for encoder in (flow.network.layers.feature_encoder, flow.network.layers.context_encoder):
        encoder.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))

    class SamplerRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "grid_sampler" in str(function):
                align_corners.append(args[4])
            return function(*args, **kwargs or {})

    with SamplerRecorder():
        assert flow(make_pan(5, (40, 32)), [0, 1, 1, 2], [1, 0, 2, 1]).shape == (4, 32, 40, 2)
    assert sum(batch_sizes) == 2 * 3
    assert align_corners and not any(
        align_corners
    )  # only align_corners=True dispatches to cuDNN, which rejects large batches


@pytest.mark.parametrize("seed", range(5))
def test_refinement_halves_a_small_error(seed, device):
    rng = np.random.default_rng(seed)
    source = make_texture(seed, max_value=220)[None].to(device)
    shift, angle = rng.integers(-4, 5, 2), rng.uniform(0, 2 * np.pi)
    initial_flow = torch.tensor(shift + 0.6 * np.array([np.cos(angle), np.sin(angle)]), device=device).float()
    brighter = source.roll(shift.tolist(), (2, 1)) + 20
    actual = refine_flow(source, brighter, initial_flow.expand(1, 128, 192, 2))[0, 12:-12, 12:-12].cpu().numpy()
    assert np.linalg.norm(actual - shift, axis=2).mean() < 0.6 / 2


def test_refinement_keeps_the_flow_of_a_uniform_image():
    uniform, flow = torch.full((1, 32, 40, 3), 90, dtype=torch.uint8), torch.linspace(-3, 3, 2560).view(1, 32, 40, 2)
    torch.testing.assert_close(refine_flow(uniform, uniform, flow), flow)
