import numpy as np
import pytest

from coseg_torch.media import find_sources
from coseg_torch.results import Detection, ResultWriter, RunInfo


class ResultBuilder:
    """Builds small synthetic videos with known masks, and writes results from them."""

    @staticmethod
    def make_clip(pattern, size=(48, 32), seed=0):
        """(T×H×W×3 pixels, T×H×W masks): a red box moves through the frames where `pattern` has a 1."""
        width, height = size
        pixels = np.empty((len(pattern), height, width, 3), np.uint8)
        pixels[:] = np.random.default_rng(seed).integers(0, 120, 3)
        masks = np.zeros(pixels.shape[:3], bool)
        for index, flag in enumerate(pattern):
            left = index % (width // 2)
            masks[index, height // 4 : height // 2, left : left + width // 3] = flag == "1"
        pixels[masks] = 230, 30, 30
        return pixels, masks

    @staticmethod
    def stage_video(writer, source, masks, probabilities=None, cuts=(), every=1):
        video = writer.create_video_writer(source.name)
        for frame in source.iter_frames(indices=lambda index: index % every == 0):
            mask = masks[frame.index]
            video.add_frame(frame, mask, probabilities[frame.index] if probabilities else 0.9 if mask.any() else 0.1)
        video.finish_video(cuts)

    def write_clips(self, out, patterns, signature="s", info=None, **options):
        """Publish a result for {video name: pattern}, with a model file that holds the signature."""
        clips = {name: self.make_clip(pattern) for name, pattern in patterns.items()}
        sources, _ = find_sources({name: pixels for name, (pixels, _) in clips.items()})
        with ResultWriter(out, signature) as writer:
            for source, (name, (_, masks)) in zip(sources, clips.items(), strict=True):
                source.name = name
                if not writer.create_video_writer(name).finished:
                    self.stage_video(writer, source, masks, **options)
            writer.model_path.write_text(signature)
            return writer.commit(sources, info or RunInfo("run", "From labels."))

    @staticmethod
    def make_values(index):
        """A 48×32 mask: value 1 moves along the top of frames 0 to 2, and value 2 stands below in frames 0 and 1."""
        values = np.zeros((32, 48), np.uint8)
        values[2:14, 2 + index : 18 + index] = index < 3
        values[20:30, 30:46] = 2 * (index < 2)
        return values

    def make_sources(self, names=("a",), seed=0):
        return find_sources({name: self.make_clip("0000", seed=seed + n)[0] for n, name in enumerate(names)})[0]

    def write_shapes(
        self, out, categories=("object",), *, instances=False, sources=None, labels=(), tracks=(1, 2), **info
    ):
        """Publish `make_values` for four frames of each source, as two categories, two instances or one object."""
        sources, object_categories = sources or self.make_sources(), [categories[0], categories[-1]]
        objects = [Detection(n + 1, object_categories[n], tracks[n], score) for n, score in enumerate((0.9, 0.8))]
        with ResultWriter(out, "s") as writer:
            for source in sources:
                video = writer.create_video_writer(source.name)
                for frame in source.iter_frames():
                    values = self.make_values(frame.index)
                    values = values if instances or len(categories) > 1 else values > 0
                    video.add_frame(frame, values, 0.95 if values.any() else 0.05, objects)
                video.finish_video()
            info = RunInfo("run", "", categories=list(categories), instances=instances, **info)
            return writer.commit(sources, info.record_labels(labels))


@pytest.fixture(scope="session")
def builder():
    return ResultBuilder()
