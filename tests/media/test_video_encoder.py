import os
import subprocess
import sys

WRITE_SCRIPT = """
import sys, cv2, numpy as np
from coseg_torch.media import write_video

texture = np.random.default_rng(0).integers(0, 255, (9, 16, 3), np.uint8)
for size in (50, 34), (96, 54), (214, 120):
    scene = cv2.resize(texture, size, interpolation=cv2.INTER_CUBIC)
    write_video(f"{sys.argv[1]}/{size[0]}.mp4", [np.roll(scene, step, 1) for step in range(12)])
"""


def test_the_same_frames_give_the_same_file_regardless_of_uninitialized_memory(tmp_path):
    def write_videos(fill_byte):
        (directory := tmp_path / fill_byte).mkdir()
        subprocess.run(
            [sys.executable, "-c", WRITE_SCRIPT, directory], env=os.environ | {"MALLOC_PERTURB_": fill_byte}, check=True
        )
        return [path.read_bytes() for path in sorted(directory.iterdir())]

    assert write_videos("255") == write_videos("1") == write_videos("190")
