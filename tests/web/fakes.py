"""Videos of flat colors, and a fake backend that segments by those colors."""

import os
import time
from types import SimpleNamespace

import cv2
import numpy as np

from coseg_torch.errors import CosegError
from coseg_torch.media import find_photos, find_sources, write_video
from coseg_torch.results import Detection, Question, ResultWriter, RunInfo
from coseg_torch.web.backend import PipelineBackend

UNSAFE_NAME = "two <img src=x onerror=alert(1)> #&é"
FRAME_COUNT, CUT = 16, 10
BLOCK, LAMP = (20, 76), (108, 16)  # points on the blue block and on the yellow lamp


def get_ball_center(frame):
    """The red ball's center. It rolls along the top of the block."""
    return 30 + 5 * frame, 48


def make_frames(seed):
    """128×96: ball, block and lamp over one scene, then a cut to another scene without them."""
    rng = np.random.default_rng(seed)
    first, second = (cv2.resize(rng.integers(0, top, (9, 12, 3), np.uint8), (128, 96)) for top in ((60, 130, 40), 20))
    cv2.circle(cv2.rectangle(first, (8, 62), (100, 88), (30, 30, 235), -1), LAMP, 10, (235, 235, 30), -1)
    frames = [cv2.circle(first.copy(), get_ball_center(frame), 16, (235, 30, 30), -1) for frame in range(CUT)]
    return frames + [second * 5 + 20] * (FRAME_COUNT - CUT)


def write_test_video(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, make_frames(seed), 8)


def classify_pixels(pixels):
    """Return uint8 [H, W] object IDs: 1 on the ball, 2 on the block, 3 on the lamp."""
    red, green, blue = np.moveaxis(pixels > 150, -1, 0)
    return np.select([red & green, red, blue], [3, 1, 2]).astype(np.uint8)


def read_objects(source, frame_index):
    return classify_pixels(next(source.iter_frames(indices=[frame_index])).pixels)


def list_objects(mask, objects):
    """Return the IDs in `objects` that `mask` mostly covers."""
    return [
        object_id for object_id in (1, 2, 3) if (objects == object_id).any() and mask[objects == object_id].mean() > 0.5
    ]


def wait_while_held(directory):
    while (directory / "hold").exists():
        time.sleep(0.02)


class FakePreviewer:
    """A click on the ball also selects the block that it touches, unless a negative prompt excludes that."""

    def __init__(self, directory):
        self.directory, self.propagated_frames = directory, []

    def prepare_frame(self, source, frame_index):
        pass

    def predict_mask(self, source, frame_index, labels, current_mask=None):
        if (self.directory / "no-weights").exists():
            raise CosegError("the weights are missing")
        objects = read_objects(source, frame_index)
        values = np.zeros_like(objects) if current_mask is None else current_mask.copy()
        for label in sorted(labels, key=lambda label: not label.present):
            x, y, width, height = label.box or (*label.click, 0, 0)
            if object_id := objects[int(y + height / 2), int(x + width / 2)]:
                selected = [1, 2] if object_id == 1 and label.click and label.present else [object_id]
                values[np.isin(objects, selected)] = object_id * label.present
        return values

    def propagate_labels(self, source, frame_index, mask, labels, frame_indices, read_mask):
        """Add or remove in the other frames the objects that `mask` adds or removes."""
        self.propagated_frames.append(frame_index)
        objects = read_objects(source, frame_index)
        before, after = (set(list_objects(values != 0, objects)) for values in (read_mask(frame_index), mask))
        for frame in source.iter_frames(indices=[index for index in frame_indices if index != frame_index]):
            objects = classify_pixels(frame.pixels)
            values = read_mask(frame.index) * ~np.isin(objects, list(before - after))
            yield frame.index, np.where(np.isin(objects, list(after - before)), objects, values)

    def close(self):
        pass


class FakeSearcher:
    """Finds frames 4 and 12 of each video, later videos with higher scores. It waits after the first while held."""

    def __init__(self, sources, directory):
        self.sources, self.directory = sources, directory

    def search_text(self, text, top):
        if text == "crash":
            raise CosegError("the weights are missing")
        hits = []
        for done, source in enumerate(self.sources, 1):
            scores = {0: 0.9, 2: 0.55} if source.is_photo_collection else {4: 0.6 + done / 10, 12: 0.55}
            hits += [SimpleNamespace(video=source.name, frame=index, score=score) for index, score in scores.items()]
            ranked = sorted(hits, key=lambda hit: -hit.score)
            yield SimpleNamespace(hits=ranked, done=done, total=len(self.sources))
            wait_while_held(self.directory)

    def search_mask(self, source, frame_index, mask, top):
        """The hit's frame index is the ID of the mask's first object."""
        hit = SimpleNamespace(
            video=source.name, frame=list_objects(mask, read_objects(source, frame_index))[0], score=1
        )
        yield SimpleNamespace(hits=[hit], done=1, total=1)

    def close(self):
        (self.directory / "hold").unlink(missing_ok=True)


class FakeBackend(PipelineBackend):
    """Finds ball and block as the first category, and the lamp as the second. Files beside `out` control it."""

    def create_previewer(self):
        return FakePreviewer(self.output_directory.parent)

    def create_searcher(self, sources):
        return FakeSearcher(sources, self.output_directory.parent)

    def import_pipeline(self):
        pass

    def run_pipeline(self, labels, queries, instances=False, progress=lambda *_: None, backup_labels=True):
        found, skipped = (find_photos if self.photos else find_sources)(self.inputs, [self.output_directory])
        sources = [found] if self.photos else found
        names = list(dict.fromkeys([*queries, *(label.category for label in labels)])) or ["object"]
        for step in range(1000):
            progress("Looking", step, 1000)
            if not (self.output_directory.parent / "hold").exists():
                break
            time.sleep(0.05)
        with ResultWriter(self.output_directory, str(time.time())) as writer:
            for source in sources:
                video = writer.create_video_writer(source.name)
                for frame in source.iter_frames():
                    frame_labels = [
                        label for label in labels if label.video == source.name and frame.index in label.frames
                    ]
                    video.add_frame(frame, *_detect_objects(frame, frame_labels, names, instances))
                video.finish_video([] if self.photos else [CUT])
            question = Question(names[0], sources[0].name, 6, "The ball or the block? Click the one that you mean.")
            info = RunInfo(
                "photos" if self.photos else "run",
                "By color.",
                {"preset": "default", "find": dict(queries)},
                skipped=skipped,
            )
            info.categories, info.instances, info.questions = names, instances, [question]
            writer.commit(sources, info.record_labels(labels))


def _detect_objects(frame, labels, names, instances):
    """Return the values, the probability and the detections. Later frames score worse."""
    categories = {1: names[0], 2: names[0]} | ({3: names[1]} if len(names) > 1 else {})
    numbers = {object_id: object_id if instances else names.index(name) + 1 for object_id, name in categories.items()}
    values = np.array([numbers.get(object_id, 0) for object_id in range(4)], np.uint8)[classify_pixels(frame.pixels)]
    for label in labels:
        category_values = [numbers[object_id] for object_id, name in categories.items() if name == label.category]
        if (label.present and label.mask is not None) or not (label.present or label.has_prompt):
            values[np.isin(values, category_values)] = 0
            values[label.read_mask() > 0 if label.present else False] = category_values[0]
    categories = {numbers[object_id]: name for object_id, name in categories.items()}
    objects = [
        Detection(value, name, value, 0.95 - frame.index / 20) for value, name in categories.items() if value in values
    ]
    return values, 0.9 if objects else 0.1, objects


class ProxyTarget:
    """Runs in the child of a `SubprocessProxy`, which must be able to import it."""

    source = None

    def get_wait_policy(self):
        return os.environ["OMP_WAIT_POLICY"]

    def is_known_source(self, source):
        is_known, self.source = source is self.source, source
        return is_known

    def map_range(self, function, count):
        yield from map(function, range(count))

    def exit_process(self, status):
        os._exit(status)
