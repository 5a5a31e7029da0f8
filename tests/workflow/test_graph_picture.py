"""The picture of `plan --graph`, read back from its SVG."""

import random
import re
from itertools import combinations
from xml.etree import ElementTree

import pytest

from hpcflow.workflow.plan.graph_picture import picture
from hpcflow.workflow.plan.planner import StepPlan


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_boxes_stand_apart_and_arrows_join_each_step_to_its_users(count):
    dice = random.Random(count)
    uses = [dice.sample(range(k), min(k, dice.randint(0, 3))) for k in range(count)]
    steps = [StepPlan(f"s{k}", "shell", "default", [f"s{j}" for j in uses[k]], 1, 1, 0) for k in range(count)]
    svg = ElementTree.fromstring(picture(steps))
    _, _, width, height = map(float, svg.get("viewBox").split())
    boxes = [[float(rect.get(key)) for key in ("x", "y", "width", "height")] for rect in svg.findall("{*}g/{*}rect")]
    assert len(boxes) == count and all(0 < x < width - w and 0 < y < height - h for x, y, w, h in boxes)
    assert all(abs(a[0] - b[0]) > a[2] or abs(a[1] - b[1]) > a[3] for a, b in combinations(boxes, 2))

    right_sides = {(x + w, y + h / 2): k for k, (x, y, w, h) in enumerate(boxes)}
    left_sides = {(x, y + h / 2): k for k, (x, y, _, h) in enumerate(boxes)}
    paths = [list(map(float, re.findall(r"[\d.]+", path.get("d")))) for path in svg.findall("{*}path")]
    joined = [(right_sides[path[0], path[1]], left_sides[path[-1], path[-2]]) for path in paths]
    assert sorted(joined) == sorted((j, k) for k in range(count) for j in uses[k])
    assert all(boxes[j][0] < boxes[k][0] for j, k in joined)
