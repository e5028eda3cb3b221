"""The speed baseline: SAM 2.1 tiny tracking one clicked object, in the same precision as this package's networks.

Only the steady state is timed, once its memory bank is full. Loading and decoding are excluded, which favors it. Its
weights are random, which does not change the computation. Requires transformers.
"""

import time
from statistics import median

import torch
import typer

from coseg_torch.utils.tensor_ops import get_half_dtype

_WARMUP_FRAMES = 8
"""The number of frames until the memory bank is full."""


@torch.inference_mode()
def measure_frame_rate(device: str) -> float:
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    dtype, frame_count = get_half_dtype(torch.device(device)), _WARMUP_FRAMES + (6 if device == "cpu" else 60)
    network = Sam2VideoModel(Sam2VideoConfig()).eval().to(device, dtype)
    side = network.config.image_size
    devices = dict.fromkeys(("inference_device", "inference_state_device", "video_storage_device"), device)
    session = Sam2VideoInferenceSession(torch.rand(frame_count, 3, side, side), 480, 854, dtype=dtype, **devices)
    center_click = {"point_coords": torch.tensor([[[[side / 2] * 2]]]), "point_labels": torch.tensor([[[1]]])}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, center_click)
    session.obj_with_new_inputs = [1]
    seconds = []
    for frame in range(frame_count):
        start = time.perf_counter()
        network(inference_session=session, frame_idx=frame).pred_masks.cpu()
        seconds.append(time.perf_counter() - start)
    return 1 / median(seconds[_WARMUP_FRAMES:])


def main(device: str = "cpu") -> None:
    print(f"{measure_frame_rate(device):.4f}")


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
