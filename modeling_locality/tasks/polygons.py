"""Writes masks as LabelMe's or COCO's polygons, with few vertices where the photo's size allows it."""

import base64
import io
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from contourpy import contour_generator
from PIL import Image, ImageDraw
from pycocotools import mask as coco_masks
from scipy.ndimage import find_objects
from scipy.spatial import KDTree

from ..core.errors import UserError
from ..core.files import COCO_FILE, COCO_FOLDER, LABELME_FOLDER
from ..core.storage import write_text
from ..data.decoding.masks import count_values
from ..data.decoding.shapes import checked_points, polygon_shape, require_few_shapes, require_pixel_coordinates
from ..data.records import CLASSES_KEY, GUESS_KEY, background_id, guess_digest

logger = logging.getLogger(__name__)

# At this level, an outline runs just inside the edges of a region's outermost pixels. That suits both pycocotools,
# which fills the pixels whose centres are inside, and LabelMe, which also fills those that the outline passes through.
_CONTOUR_LEVEL = 0.51
_TOLERANCE = 1 / 400  # of the photo's longer side, is the most that an outline may move
_MAX_EXACT_BORDER = 32  # a border of up to this many pixels is not simplified
_MIN_AGREEMENT = 0.995  # the share of pixels that simplified outlines must give their own class
_MIN_IOU = 0.95  # and the IoU that each class must keep, however small it is
_LABELME_VERSION = "5.4.0"
_UNREADABLE = "{} gets one mask per class instead of polygons, which `train` would refuse: {}."

Polygon = tuple[int, np.ndarray]  # a class id, and (vertices, 2) of x and y


class Region(NamedTuple):
    """Connected pixels of one class. Its outline and each of its holes are (vertices, 2) arrays of x and y."""

    class_id: int
    outline: np.ndarray
    holes: list[np.ndarray]


def class_boxes(mask: np.ndarray) -> Iterator[tuple[int, slice, slice]]:
    """Yield the id of each class in the mask, with the rows and the columns that it spans."""
    for class_id, box in enumerate(find_objects(mask.astype(np.int32) + 1)):
        if box is not None:
            rows, columns = box
            yield class_id, rows, columns


def _corners(ring: np.ndarray) -> np.ndarray:
    """Return the vertices at which a closed contour turns."""
    steps = np.roll(ring, -1, axis=0) - ring
    before = np.roll(steps, 1, axis=0)
    turns = ~np.isclose(before[:, 0] * steps[:, 1], before[:, 1] * steps[:, 0])
    return ring[turns]


def _trace(mask: np.ndarray) -> list[Region]:
    """Return the regions, largest first, with a vertex at every pixel's edge."""
    regions: list[Region] = []
    for class_id, rows, columns in class_boxes(mask):
        inside = np.pad(mask[rows, columns] == class_id, 1)
        x = np.arange(columns.start - 1, columns.stop + 1) + 0.5
        y = np.arange(rows.start - 1, rows.stop + 1) + 0.5
        contours: Any = contour_generator(x, y, inside, fill_type="OuterOffset").filled(_CONTOUR_LEVEL, 2)
        require_few_shapes(len(regions) + len(contours[0]))
        for points, offsets in zip(*contours, strict=True):
            outline, *holes = [ring[:-1].round(2) for ring in np.split(points, offsets[1:-1])]
            regions.append(Region(class_id, outline, holes))
    return sorted(regions, key=lambda region: -np.ptp(region.outline, axis=0).prod())


def _simplify(ring: np.ndarray, class_id: int, padded_mask: np.ndarray, tolerances: dict[int, float]) -> np.ndarray:
    """Apply Douglas-Peucker to the border with each neighbour. Both sides keep the same vertices, and so still meet."""
    border = ring.round(1)
    x, y = (2 * border - ring + 1).astype(int).T
    neighbours = padded_mask[y, x]
    starts = np.flatnonzero(neighbours != np.roll(neighbours, 1)).tolist() or [np.lexsort(border.T)[0]]
    is_kept = np.ones(len(ring), bool)
    for start, end in pairwise([*starts, starts[0] + len(ring)]):
        tolerance = min(tolerances[class_id], tolerances.get(neighbours[start], np.inf))
        if tolerance >= 1 and end - start > _MAX_EXACT_BORDER:  # a finer tolerance saves few vertices
            indices = np.arange(start, end) % len(ring)
            direction = 1 if class_id < neighbours[start] else -1
            line = shapely.LineString(np.column_stack([border[indices], indices])[::direction])  # z is the index
            line = line.simplify(min(tolerance, len(indices) ** 0.5 / 8), preserve_topology=False)
            is_kept[indices] = np.isin(indices, np.array(line.coords)[:, 2])
    area = shapely.Polygon(ring[is_kept]).area if is_kept.sum() > 2 else 0
    keeps_area = np.isclose(area, shapely.Polygon(ring).area, rtol=0.1)  # a thin region may not
    return _corners(ring[is_kept] if keeps_area else ring)


def _regions(mask: np.ndarray) -> list[Region]:
    """Return the regions with the simplest outlines that still agree with the mask. A thin class's may be exact."""
    exact = _trace(mask)
    padded_mask = np.pad(mask.astype(np.int16), 1, constant_values=[(-1, -2), (-3, -4)])  # each side is a neighbour
    tolerances = {region.class_id: _TOLERANCE * max(mask.shape) for region in exact}
    while True:
        regions = []
        for class_id, outline, holes in exact:
            outline, *holes = [_simplify(ring, class_id, padded_mask, tolerances) for ring in (outline, *holes)]
            regions.append(Region(class_id, outline, holes))
        simplified = {class_id for class_id, tolerance in tolerances.items() if tolerance >= 1}
        too_coarse = simplified and simplified & _distorted_classes(regions, mask)
        if not too_coarse:
            return regions
        for class_id in too_coarse:
            tolerances[class_id] /= 1.5


def _distorted_classes(regions: list[Region], mask: np.ndarray) -> set[int]:
    """Return the classes that LabelMe or pycocotools would draw too far from the mask."""
    by_labelme = Image.new("I", mask.shape[::-1], -1)
    by_coco = np.full(mask.shape, -1, np.int32)
    for class_id, outline, _ in regions:
        ImageDraw.Draw(by_labelme).polygon(outline.ravel().tolist(), class_id)
        if shape := polygon_shape([outline], mask.shape[::-1]):
            inside = coco_masks.decode(shape.runs).astype(bool)
            by_coco[shape.top :, shape.left :][: inside.shape[0], : inside.shape[1]][inside] = class_id
    areas = count_values(mask)
    distorted = set()
    for drawn in (np.asarray(by_labelme), by_coco):
        is_wrong = drawn != mask
        if is_wrong.mean() > 1 - _MIN_AGREEMENT:
            return set(areas)
        lost = Counter(mask[is_wrong].tolist())
        gained = Counter(drawn[is_wrong].tolist())
        distorted |= {each for each, area in areas.items() if area - lost[each] < _MIN_IOU * (area + gained[each])}
    return distorted


def _stacked(mask: np.ndarray, background: int | None) -> list[Polygon]:
    """Return outlines in an order in which each hole is painted over. The background is drawn only in holes."""
    covered = Image.new("1", mask.shape[::-1])
    polygons = []
    for class_id, outline, _ in _regions(mask):
        x, y = outline[0].astype(int).tolist()
        if class_id != background or covered.getpixel((x, y)):
            ImageDraw.Draw(covered).polygon(outline.ravel().tolist(), int(class_id != background))
            polygons.append((class_id, outline))
    return polygons


def _cut_open(mask: np.ndarray, background: int | None) -> list[Polygon]:
    """Return polygons that do not overlap. Each leaves its holes out, and reaches them by cuts of no width."""
    polygons = []
    for class_id, outline, holes in _regions(mask):
        if class_id == background:
            continue
        detours = [[vertex] for vertex in outline]
        tree = KDTree(outline)
        for hole in holes:
            _, nearest = tree.query(hole[0])
            detours[nearest] += [*hole, hole[0], outline[nearest]]
        polygons.append((class_id, np.concatenate(detours)))
    return polygons


def _require_readable(polygons: list[Polygon]) -> list[Polygon]:
    require_pixel_coordinates([checked_points(points) for _, points in polygons])
    return polygons


def labelme_shapes(mask: np.ndarray, names: Sequence[str], photo: str) -> list[dict[str, Any]]:
    """Return a mask as LabelMe's shapes, of which the later wins an overlap."""
    background = background_id(names)
    shapes: list[dict[str, Any]] = []
    try:
        for class_id, points in _require_readable(_stacked(mask, background)):
            shapes.append({"label": names[class_id], "shape_type": "polygon", "points": points.tolist()})
    except UserError as error:
        logger.warning(_UNREADABLE.format(photo, error))
        for class_id, rows, columns in class_boxes(mask):
            if class_id != background:
                png = io.BytesIO()
                Image.fromarray(np.uint8(mask[rows, columns] == class_id)).save(png, "PNG")
                box = [[columns.start, rows.start], [columns.stop - 1, rows.stop - 1]]
                encoded = base64.b64encode(png.getvalue()).decode()
                shapes.append({"label": names[class_id], "shape_type": "mask", "points": box, "mask": encoded})
    return [shape | {"group_id": None, "flags": {}} for shape in shapes]


def coco_annotations(mask: np.ndarray, names: Sequence[str], photo: str) -> list[dict[str, Any]]:
    """Return a mask as COCO's annotations, without their ids. Categories count from 1, since CVAT drops a 0."""
    background = background_id(names)
    objects = []  # each object's class id, its `segmentation` field, and its run lengths
    try:
        for class_id, points in _require_readable(_cut_open(mask, background)):
            outlines = [points.ravel().tolist()]
            objects.append((class_id, outlines, coco_masks.frPyObjects(outlines, *mask.shape)[0]))
    except UserError as error:
        logger.warning(_UNREADABLE.format(photo, error))
        for class_id, _, _ in class_boxes(mask):
            if class_id != background:
                runs = coco_masks.encode(np.asfortranarray(mask == class_id, np.uint8))
                objects.append((class_id, runs | {"counts": runs["counts"].decode()}, runs))
    return [
        {
            "category_id": class_id + 1,
            "segmentation": segmentation,
            "area": int(coco_masks.area(runs)),
            "bbox": coco_masks.toBbox(runs).tolist(),
            "iscrowd": int(isinstance(segmentation, dict)),
        }
        for class_id, segmentation, runs in objects
    ]


def _write_photo(path: Path, photo: np.ndarray) -> None:
    """Write the photo as the model saw it, upright and in 8 bits, so that it fits its polygons in every program."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo).save(path, compress_level=1)


class LabelMeWriter:
    """Writes `labelme/NAME.json`, with the photo beside it."""

    photo_files = (f"{LABELME_FOLDER}/**/*.json", f"{LABELME_FOLDER}/**/*.png")
    shared_files = ()

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def add(self, stage: Path, stem: str, photo: np.ndarray, mask: np.ndarray) -> None:
        path = stage / LABELME_FOLDER / f"{stem}.png"
        _write_photo(path, photo)
        shapes = labelme_shapes(mask, self._names, stem)
        flags = {"checked": False}  # LabelMe shows a tick box, with which a person accepts the file as it is
        content = {
            "version": _LABELME_VERSION,
            CLASSES_KEY: self._names,  # LabelMe keeps keys that it does not know
            "flags": flags,
            GUESS_KEY: guess_digest(shapes, flags),
            "shapes": shapes,
            "imagePath": path.name,
            "imageData": None,
            "imageHeight": mask.shape[0],
            "imageWidth": mask.shape[1],
        }
        write_text(path.with_suffix(".json"), json.dumps(content))


class CocoWriter:
    """Writes `annotations.json`, with the photos in `coco/`.

    The file's first line has all but the annotations. Those have a line each, so they need not stay in memory.
    """

    name = COCO_FILE
    photo_files = (f"{COCO_FOLDER}/**/*.png",)
    _LAST_LINE = "]}\n"

    def __init__(self, names: list[str]) -> None:
        self.shared_files = (self,)
        self._names = names
        self._images: dict[str, dict[str, Any]] = {}  # by file name
        self._num_annotations = 0
        self._new_lines: list[str] = []

    def read(self, path: Path) -> None:
        with path.open() as file:
            images = json.loads(next(file) + self._LAST_LINE)["images"]
            self._num_annotations = sum(line != self._LAST_LINE for line in file)
        self._images = {image["file_name"]: image for image in images}

    def add(self, stage: Path, stem: str, photo: np.ndarray, mask: np.ndarray) -> None:
        name = f"{stem}.png"  # CVAT matches it with the names of the photos that it was given
        _write_photo(stage / COCO_FOLDER / name, photo)
        if name in self._images:
            return
        image_id = len(self._images) + 1
        self._images[name] = {"id": image_id, "file_name": name, "height": mask.shape[0], "width": mask.shape[1]}
        for annotation in coco_annotations(mask, self._names, stem):
            comma = "," if self._num_annotations else ""
            self._num_annotations += 1
            line = json.dumps({"id": self._num_annotations, "image_id": image_id, **annotation})
            self._new_lines.append(f"{comma}{line}\n")

    def write(self, path: Path, earlier: Path) -> None:
        categories = [{"id": index, "name": name} for index, name in enumerate(self._names, 1)]
        header = {"info": {}, CLASSES_KEY: self._names, "categories": categories, "images": [*self._images.values()]}
        with path.open("w") as file:
            file.write(json.dumps(header).removesuffix("}") + ', "annotations": [\n')
            if earlier.exists():
                with earlier.open() as lines:
                    file.writelines(line for line in islice(lines, 1, None) if line != self._LAST_LINE)
            file.writelines([*self._new_lines, self._LAST_LINE])
        self._new_lines.clear()


POLYGON_WRITERS: dict[str, type[LabelMeWriter | CocoWriter]] = {"labelme": LabelMeWriter, "coco": CocoWriter}
