"""The `.html` and `.svg` exports. The browser tests need Playwright, and Chromium on PATH."""

import copy
import linecache
import os
import pickle
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
import qwen
import torch
from torch import nn
from toys import COUNTS, Block, Stack

from rewriter import export
from rewriter.api import preview
from rewriter.options import Options
from rewriter.plan.fallback import Fallback, Kind
from rewriter.plan.graph import SNAPSHOTS, Line, Place, Plan
from rewriter.plan.model import Part
from rewriter.reports.boxes import Box, boxes_of
from rewriter.reports.figures import figures_of
from rewriter.reports.layout import lay_out
from rewriter.reports.operands import operands_of
from rewriter.reports.page import as_page, as_svg
from rewriter.reports.report import build_report

SVG = "{http://www.w3.org/2000/svg}"
HOSTILE = '</script></title>"><img src=x onerror=alert(1)><script>alert(2)</script>]]>&amp;{{ 7*7 }}\x00\x1b\ud800模型é'
VISIBLE = HOSTILE.replace("\x00\x1b\ud800", r"\x00\x1b\ud800")


class LeakyBlock(Block):
    """The MLP's hidden value has a second user, which makes it a near miss."""

    def forward(self, x):
        hidden = self.mlp[0](self.norm(x))
        return self.mlp[2](self.mlp[1](hidden)) + hidden.mean()


def plan_of(model):
    return preview(model, (torch.randn(2, 16),), None, Options("ascend", preview=True, keep_graphs=True))


@pytest.fixture(scope="module")
def original():
    return plan_of(Stack())


@pytest.fixture(scope="module")
def qwen_plan():
    options = Options("ascend", preview=True, keep_graphs=True)
    return preview(qwen.tiny(dtype=torch.bfloat16), (), qwen.inputs(dtype=torch.bfloat16), options)


@pytest.fixture
def plan(original):
    return copy.deepcopy(original)


@pytest.fixture
def hostile(plan, monkeypatch):
    """Every text that can come from the user's code is hostile."""
    monkeypatch.setitem(linecache.cache, HOSTILE, (0, None, [HOSTILE], HOSTILE))
    place = Place(HOSTILE, f"{HOSTILE}:1")
    for graph in (graph for part in plan.parts for graph in part.graphs):
        for lines in graph.listings.values():
            lines[:] = [replace(line, label=HOSTILE, place=place, constants=[HOSTILE]) for line in lines]
        for site in graph.matches:
            site.place, site.kernel, site.declined = place, HOSTILE, {HOSTILE: HOSTILE}
    parts = [replace(part, path=HOSTILE, fallbacks=[Fallback(Kind.BREAK, HOSTILE)]) for part in plan.parts]
    return replace(plan, name=HOSTILE, parts=parts)


def node(name, inputs=(), kind="call"):
    return Line(name, "call_function", kind, name, list(inputs), [], "", Place("", "a.py:1"), "", None, [])


def with_graph(plan, nodes):
    graph = Plan(listings={"normalized": nodes, "fused": []})
    return replace(plan, parts=[Part("one", is_block=True, runs=[(graph,)])])


def boxes(svg, side, kind="box"):
    groups = ElementTree.fromstring(svg).findall(f".//{SVG}g[@class='{side}']/{SVG}g")
    return [group for group in groups if kind in group.get("class").split()]


def lines(box):
    return [text.text for text in box.iter(f"{SVG}text")]


def test_the_picture_marks_fused_ops_once_for_repeated_blocks(plan):
    svg = as_svg(plan, "fused")
    assert sorted(lines(box)[:2] for box in boxes(svg, "after", "fused")) == [
        ["gelu_mlp", "npu_gelu"],
        ["rms_norm", "npu_rms_norm"],
        ["rms_norm", "npu_rms_norm"],
    ]
    assert not boxes(svg, "before", "fused")
    assert "blocks.[0-2]" in svg


@pytest.mark.parametrize("stage", SNAPSHOTS)
def test_only_stages_that_hold_ops_mark_them(plan, stage):
    assert bool(boxes(as_svg(plan, stage), "after", "fused")) == (stage not in ("captured", "normalized"))
    assert "npu_rms_norm" in as_page(plan, stage)


def test_sizes_weights_and_views_are_folded(plan):
    nodes = [
        node("x", kind="input"),
        node("n", kind="size"),
        node("q.weight", kind="weight"),
        node("q.bias", kind="weight"),
        node("linear", ("x", "q.weight", "q.bias")),
        node("reshape", ("linear", "n"), "view"),
        node("left", ("reshape",), "view"),
        node("right", ("reshape",), "view"),
    ]
    drawn = [lines(box) for box in boxes(as_svg(with_graph(plan, nodes), "fused"), "before")]
    assert drawn == [["x"], ["linear · reshape", "q.*"], ["left"], ["right"]]


@pytest.mark.parametrize("ending", [".html", ".svg"])
def test_export_is_deterministic(tmp_path, plan, ending):
    export(Stack(), tmp_path / f"model{ending}", (torch.randn(2, 16),), platform="ascend")
    draw = as_page if ending == ".html" else as_svg
    assert (tmp_path / f"model{ending}").read_text("utf-8") == draw(plan, "fused")


def test_hostile_names_stay_text_in_the_picture(hostile):
    root = ElementTree.fromstring(as_svg(hostile, "fused").encode())
    assert root.find(f"{SVG}title").text == VISIBLE
    assert {element.tag for element in root.iter()}.isdisjoint({f"{SVG}script", f"{SVG}img"})


def test_a_huge_tangled_graph_keeps_every_node(plan):
    nodes = [node(f"n{i}", (f"n{i - 1}", f"n{(i - 1) // 1000 * 1000}") if i else ()) for i in range(5000)]
    drawn = boxes(as_svg(with_graph(plan, nodes), "fused"), "before")
    assert [lines(box)[0] for box in drawn] == [node.name for node in nodes]
    assert lines(drawn[-1])[-1] == "from n4000"  # an edge from an earlier band is named instead of drawn


def operands(plan, op, stage="fused"):
    found = (x for figure in figures_of(plan, stage) for x in operands_of(figure).items())
    return [[(x.parameter, x.name) for x in own] for mark, own in found if mark.record.op == op]


@pytest.mark.parametrize("stage", ["normalized", "fused", "lowered"])
def test_an_operand_is_named_after_all_that_it_joins(qwen_plan, stage):
    assert operands(qwen_plan, "attention", stage) == [
        [
            ("query", "cat(rope(attn.norm_added_q, …), rope(attn.norm_q, …))"),
            ("key", "cat(rope(attn.norm_added_k, …), rope(attn.norm_k, …))"),
            ("value", "cat(attn.add_v_proj, attn.to_v)"),
        ]
    ]
    first, _, second, _ = (dict(own) for own in operands(qwen_plan, "modulated_norm", stage)[:4])
    assert first == {"x": "hidden_states", "scale": "img_mod.1[0][1]", "shift": "img_mod.1[0][0]"}
    assert second["x"] == "gated_residual(hidden_states, img_mod.1[0][2], attn.to_out.0)"


class Pair(nn.Module):
    def forward(self, x):
        return x.sin(), x.cos()


class Derived(Block):
    def __init__(self, width):
        super().__init__(width)
        self.pair = Pair()

    def forward(self, x):
        wide = self.mlp[0](x)
        sources = [x, 2 - x, wide[:, :16], self.mlp[2](wide).view(2, 1, 16), *self.pair(x)]
        return sum(self.norm(source).view(2, 16) for source in sources)


def test_only_a_tensor_with_that_value_goes_by_an_argument_or_a_module():
    names = [dict(own)["x"] for own in operands(plan_of(Stack(2, block=Derived)), "rms_norm")]
    assert names[:6] == ["x", "rsub(x)", "mlp.0[…]", "mlp.2", "sin(x)", "cos(x)"]


def test_a_near_miss_takes_what_enters_its_nodes():
    [taken] = operands(plan_of(Stack(block=LeakyBlock)), "gelu_mlp")
    assert taken[:2] == [("", "norm"), ("", "mlp.0.weight")]


def test_the_members_of_a_fusion_have_its_kernel_without_the_vendor_s_packages(qwen_plan):
    kernels = {(site.op, site.kernel) for site in build_report(qwen_plan).matches if "attn" in site.module}
    assert kernels == {
        ("rms_norm", "norm_rope_concat"),
        ("rope", "norm_rope_concat"),
        ("attention", "attention_forward"),
    }
    assert "npu_rotary_mul" not in as_page(qwen_plan, "fused")
    assert "npu_rms_norm" in as_page(qwen_plan, "fused")  # txt_norm, which is in no fusion
    earlier = build_report(qwen_plan).to_dict()  # as a release that gave each member a kernel of its own wrote it
    for site in earlier["matches"]:
        site["kernel"] = {"rope": "npu_rotary_mul", "rms_norm": "npu_rms_norm"}.get(site["op"], site["kernel"])
    assert not build_report(qwen_plan).lost_since(earlier)


class Spelled(Block):
    def forward(self, x):
        square = x * x
        return torch.cat([self.norm(x), torch.where(x > 0, 0.5, square), square.sum([0], keepdim=True)])[:2]


def test_a_tooltip_has_every_argument_in_its_place():
    drawn = boxes(as_svg(plan_of(Stack(2, block=Spelled)), "fused"), "after")
    calls = [line.partition(" = ")[2] for box in drawn for line in box.find(f"{SVG}title").text.splitlines()]
    for call in [
        "aten.mul.Tensor(x, x)",
        "ops.rms_norm(x, norm.weight, 1e-06)",
        "aten.where.ScalarSelf(gt, 0.5, mul)",
        "aten.sum.dim_IntList(mul, [0], True)",
        "aten.cat([rms_norm, where, sum_1])",
    ]:
        assert call in calls


def tangle(seed, count=40):
    chance = random.Random(seed)
    return [chance.choices(range(i), k=chance.randrange(4)) if i else [] for i in range(count)]


SHAPES = {
    "single": [[]],
    "disconnected": [[], [0], [], [], [3], [3]],
    "duplicate edges": [[], [0, 0], [0, 1, 0]],
    "source listed after its user": [[2], [0], []],
    "cycle": [[], [0, 3], [1], [2], [3]],
    "wide fan": [[], *[[0]] * 30, range(1, 31)],
    **{f"tangle {seed}": tangle(seed) for seed in range(5)},
}


def covers(placed, a, b):
    """Whether the rectangle with corners a and b reaches inside a box."""
    (left, right), (top, bottom) = sorted((a[0], b[0])), sorted((a[1], b[1]))
    return left < placed.x + placed.width and placed.x < right and top < placed.y + placed.height and placed.y < bottom


def touches(placed, point):
    return placed.x <= point[0] <= placed.x + placed.width and point[1] in (placed.y, placed.y + placed.height)


@pytest.mark.parametrize("shape", SHAPES)
def test_edges_join_their_boxes_and_nothing_runs_through_a_box(shape):
    given = [Box([node("n" * (1 + i * 7 % 20))], [], ["w"] * (i % 2), [], None) for i in range(len(SHAPES[shape]))]
    for box, sources in zip(given, SHAPES[shape], strict=True):
        box.inputs += [given[source] for source in sources]
    drawing = lay_out(given)
    placed = {each.box: each for each in drawing.boxes}
    assert list(placed) == given
    assert not any(covers(a, (b.x, b.y), (b.x + b.width, b.y + b.height)) for a, b in combinations(drawing.boxes, 2))
    assert all(0 < b.x < drawing.width - b.width and 0 < b.y < drawing.height - b.height for b in drawing.boxes)
    links = [(placed[source], placed[box]) for box in given for source in dict.fromkeys(box.inputs)]
    for (source, user), edge in zip(links, drawing.edges, strict=True):
        assert touches(source, edge.points[0]) and touches(user, edge.points[-1])
        assert source.y < user.y or shape == "cycle"
        assert all(0 < x < drawing.width and 0 < y < drawing.height for x, y in edge.points)
        assert not any(covers(box, a, b) for a, b in pairwise(edge.points) for box in drawing.boxes)


def test_the_boxes_of_a_match_form_a_straight_column(plan):
    figure = figures_of(plan, "fused")[0]
    drawing = lay_out(boxes_of(figure.before, figure.marks, "before"))
    assert figure.marks
    for mark in figure.marks:
        assert len({each.x + each.width // 2 for each in drawing.boxes if mark in each.box.marks}) == 1


def test_another_process_draws_the_same_picture(plan):
    nodes = [node(f"n{i}", [f"n{source}" for source in sources]) for i, sources in enumerate(tangle(0))]
    plan.parts.extend(with_graph(plan, nodes).parts)
    script = """
import pickle, sys
from rewriter.reports.page import as_svg
sys.stdout.buffer.write(as_svg(pickle.load(sys.stdin.buffer), "fused").encode())
"""
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    drawn = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(plan), env=environment)
    assert drawn.decode() == as_svg(plan, "fused")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # as root, Chromium starts only with --no-sandbox
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, chromium_sandbox=not is_root)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a plan's page, or else page.html. Any error, dialog, console message or further request fails the test."""
    page, path, trouble = browser.new_page(viewport={"width": 1100, "height": 600}), tmp_path / "page.html", []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def visit(plan=None, address=""):
        if plan:
            path.write_text(as_page(plan, "fused"), encoding="utf-8")
        page.goto(path.as_uri() + address)
        return page

    yield visit
    page.close()
    assert not trouble


def selected(page, side):
    return page.locator(f".{side} .box.selected .name").all_text_contents()


def overlap(a, b):
    return all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in [("x", "width"), ("y", "height")])


def test_a_click_highlights_reveals_and_explains_a_match(visit, plan):
    match = next(site for site in figures_of(plan, "fused")[0].plan.matches if site.op == "gelu_mlp")
    match.declined = {"other_kernel": "it needs half precision"}
    page = visit(plan)
    assert page.locator(".counts li").all_inner_texts() == [f"{COUNTS[op]} {op}" for op in sorted(COUNTS)]

    page.click("nav .match:has-text('gelu_mlp')")
    assert (selected(page, "before"), selected(page, "after")) == (["linear", "gelu", "linear"], ["gelu_mlp"])
    canvas = page.locator(".before .canvas:visible").bounding_box()
    assert all(overlap(box.bounding_box(), canvas) for box in page.locator(".before .box.selected").all())
    details = page.locator(".details:visible").inner_text()
    for text in ["npu_gelu", "other_kernel: it needs half precision", "float32[32, 16]", "toys.py:"]:
        assert text in details
    assert "self.mlp(self.norm(x))" in page.locator(".current:visible").inner_text()

    page.click(".after .fused:has-text('rms_norm'):visible")
    assert selected(page, "before") == ["pow", "mean", "add", "rsqrt", "mul", "mul"]
    page.keyboard.press("Escape")
    assert page.locator(".selected, .details:visible").count() == 0


def test_boxes_hold_their_text_and_do_not_overlap(visit, plan):
    page = visit(plan)
    rects = [rect.bounding_box() for rect in page.locator(".before .box rect:visible").all()]
    assert len(rects) > 10
    assert not any(overlap(a, b) for a, b in combinations(rects, 2))
    fits = "box => box.getBBox().width <= box.querySelector('rect').getBBox().width"
    assert page.locator(".box:visible").evaluate_all(f"boxes => boxes.every({fits})")


def test_zoom_and_pan_keep_the_selection(visit, plan):
    page = visit(plan)
    page.click("nav .match:has-text('gelu_mlp')")
    box = page.locator(".before .box.selected rect").nth(1)
    start = box.bounding_box()
    page.click(".before [data-zoom=in]:visible")
    zoomed = box.bounding_box()
    assert zoomed["width"] > 1.2 * start["width"]
    page.mouse.move(300, 200)
    page.mouse.down()
    page.mouse.move(300, 260)
    page.mouse.up()
    assert box.bounding_box()["y"] == pytest.approx(zoomed["y"] + 60, abs=2)


def test_a_near_miss_shows_its_reason_and_nodes(visit):
    plan = plan_of(Stack(block=LeakyBlock))
    page = visit(plan)
    page.click("nav .miss")
    assert "gelu" in selected(page, "before")
    assert build_report(plan).near_misses[0].reason in page.locator(".details:visible").inner_text()


def test_hostile_names_execute_nothing(visit, hostile):
    page = visit(hostile)
    page.click("nav .match")
    assert page.locator("h1").inner_text() == page.locator(".code li:visible").inner_text() == VISIBLE
    page.click("[data-view=report]")
    assert VISIBLE in page.locator("#report").inner_text()
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)


@pytest.mark.parametrize("has_graph", [True, False])
def test_plans_with_nothing_to_show(visit, has_graph):
    plan = plan_of(nn.Linear(16, 4))
    plan = with_graph(plan, [node("alone")]) if has_graph else replace(plan, parts=[])
    assert not boxes(as_svg(plan, "fused"), "after")
    page = visit(plan)
    assert page.locator(".counts").inner_text() == "no matches"
    assert ("alone" if has_graph else "No graph was captured") in page.locator("main > section:visible").text_content()


def shown(page):
    return page.locator(".details:visible h2").all_inner_texts()


def test_the_selection_lives_in_the_address(visit, plan):
    page = visit(plan)
    page.click("nav .match:has-text('gelu_mlp')")
    first, address = shown(page), page.url
    page.reload()
    assert shown(page) == first and selected(page, "after") == ["gelu_mlp"]
    page.click("nav .match:has-text('rms_norm')")
    page.go_back()
    page.wait_for_selector(".details:visible:has-text('gelu_mlp')")
    other = page.context.browser.new_page()
    other.goto(address)
    assert shown(other) == first
    other.goto(address.partition("#")[0] + '#view=no"such&site=]&after=x')
    other.wait_for_selector(".details:visible", state="hidden")
    assert other.locator("main > section:visible").count() == 1
    other.close()


def test_an_edge_can_be_followed_and_a_double_click_keeps_the_match(visit, plan):
    page = visit(plan)
    page.dblclick(".after .fused:has-text('gelu_mlp'):visible")
    assert selected(page, "after") == ["gelu_mlp"]
    lit = [page.locator(f".after .box.{kind} .name").all_text_contents() for kind in ("feeds", "uses")]
    assert lit == [["rms_norm"], ["add"]] and page.locator(".edge.feeds, .edge.uses").count() == 2
    page.click(".neighbours a.uses")
    page.wait_for_selector(".picked:has-text('add')")
    assert page.locator(".after .box.feeds .name").all_text_contents() == ["x", "gelu_mlp"]


def test_the_keyboard_alone_will_do(visit, plan):
    page = visit(plan)
    for key, op in [("j", "rms_norm"), ("j", "gelu_mlp"), ("i", "rms_norm"), ("ArrowDown", "gelu_mlp")]:
        page.keyboard.press(key)
        assert op in shown(page)[0]
    assert page.locator("nav [tabindex='0']").count() == 1
    page.keyboard.press("w")
    assert page.locator(".pane:visible").count() == 1
    page.keyboard.press("r")
    page.click("#report a:text-is('gelu_mlp')")
    page.wait_for_selector(".details:visible:has-text('gelu_mlp')")
    bar = page.locator(".after .bar .quiet:visible").inner_text()
    assert f"{bar.partition(', ')[2]} after" in page.locator("summary").first.text_content()


class Broken(Block):
    def forward(self, x):
        square = x.pow(2)
        variance = square.mean(-1, keepdim=True)
        x = x * torch.rsqrt(variance + 1e-6)
        torch._dynamo.graph_break()
        return self.mlp(x)


def test_a_break_and_all_the_lines_of_a_match_are_shown(visit):
    page = visit(plan_of(Stack(block=Broken)))
    page.click("nav .match:has-text('rms_norm')")
    assert [line.split()[0] for line in page.locator(".current:visible").all_inner_texts()] == [
        "square",
        "variance",
        "x",
    ]
    assert "piece 1 of 2" in page.locator(".broken:visible").inner_text()
    assert page.locator(".break .name:visible").all_text_contents() == ["graph break"] * 2
    assert "Ascend A2" in page.locator("header").inner_text()


def test_like_matches_are_told_apart_and_fusions_are_listed(visit, qwen_plan):
    page = visit(qwen_plan)
    rows = page.locator("nav .match[data-view=g1]").all_inner_texts()
    assert len(set(rows)) == len(rows) > 15 and not any("line" in row.split() for row in rows)
    page.keyboard.press("r")
    page.click("#report a:text-is('norm_rope_qkv')")
    page.wait_for_selector(".details:visible:has-text('norm_rope_qkv')")


def test_measured_times_errors_and_precision_are_on_the_page(tmp_path, measured):
    measured(plain=0.002, cpp_gemm=0.001)
    options = {"backend": "eager", "precision": "int8", "max_error": 0.05, "measure": True}
    export(Stack(2, width=64), tmp_path / "page.html", (torch.randn(40, 64),), **options)
    text = (tmp_path / "page.html").read_text("utf-8")
    for part in ["plain 2&nbsp;ms", "<dt>Error</dt>", "In 8 bits it differs", "<h2>Precision</h2>", "cpp_int8"]:
        assert part in text


def test_a_measured_page_in_the_browser(visit, tmp_path, measured):
    measured(plain=0.002, cpp_gemm=0.001)
    export(Stack(2, width=64), tmp_path / "page.html", (torch.randn(40, 64),), backend="eager", measure=True)
    page = visit()
    for match in page.locator("nav .match").all():
        match.click()
        error = page.locator(".details:visible dt:text-is('Error') + dd").inner_text()
        assert 0 <= float(error.partition(",")[0]) < 1e-5
    assert page.locator("nav .match").count() == 3
    page.keyboard.press("r")
    assert "That is within the policy" in page.locator("#report").inner_text()


def is_inside(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    sides = [("x", "width"), ("y", "height")]
    return all(b[at] - 1 <= a[at] and a[at] + a[size] <= b[at] + b[size] + 1 for at, size in sides)


def test_a_box_that_is_clicked_low_stays_in_sight(visit, qwen_plan):
    page = visit(qwen_plan)
    box, canvas = page.locator(".after .fused:has-text('attention_forward')"), page.locator(".after .canvas:visible")
    page.click("nav .match:has-text('attention')")  # which zooms in
    page.keyboard.press("Escape")
    box.evaluate("box => box.scrollIntoView({block: 'end', inline: 'center'})")
    bottom = box.bounding_box()["y"]
    box.click()
    assert page.locator(".details:visible").bounding_box()["y"] < bottom and is_inside(box, canvas)
    assert not overlap(box.bounding_box(), page.locator(".neighbours:visible").bounding_box())
    place = box.bounding_box()
    box.click()
    assert box.bounding_box() == place


def test_the_details_show_their_source_and_can_be_resized(visit, qwen_plan):
    page = visit(qwen_plan)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.click("nav .match:has-text('rms_norm'):has-text('attn.norm_k')")
    details, splitter = page.locator(".details:visible"), page.locator(".splitter:visible")
    marked = page.locator(".current:visible").all()
    assert len(marked) > 3 and all(is_inside(line, details) for line in marked)

    def height():
        return details.bounding_box()["height"]

    start, grip = height(), splitter.bounding_box()["y"] + 3
    page.mouse.move(600, grip)
    page.mouse.down()
    page.mouse.move(600, grip - 50)
    page.mouse.up()
    assert height() == pytest.approx(start + 50, abs=1)
    splitter.press("ArrowDown")
    assert height() == pytest.approx(start + 10, abs=1)
    page.click("[data-enlarge]:visible")
    assert height() == start
    page.keyboard.press("e")
    assert height() > 500 and is_inside(details, page.locator("body"))
    assert is_inside(page.locator(".after .box.selected"), page.locator(".after .canvas:visible"))


@pytest.mark.parametrize("way", ["key", "click", "address"])
def test_the_report_scrolls_by_keyboard_as_it_opens(visit, qwen_plan, way):
    page = visit(qwen_plan, "#view=report" if way == "address" else "")
    if way == "key":
        page.keyboard.press("r")
    elif way == "click":
        page.click("nav [data-view=report]")
    page.keyboard.press("ArrowDown")
    page.wait_for_function("() => document.getElementById('report').scrollTop > 0")
    assert page.locator("#report:focus").is_visible()


def test_the_focus_follows_an_edge_and_a_link(visit, plan):
    page = visit(plan)
    page.click(".after .fused:has-text('rms_norm'):visible")
    page.focus(".neighbours a.uses")
    for name in ["gelu_mlp", "add", "output"]:
        page.keyboard.press("Enter")
        assert page.locator(".picked .name").text_content() == name
        assert page.locator(".neighbours a:focus").count() == 1
    page.keyboard.press("r")
    page.press("#report a:text-is('gelu_mlp')", "Enter")
    assert "gelu_mlp" in page.locator("nav :focus").inner_text()


@pytest.mark.parametrize("width", [1000, 800, 600, 360])
def test_a_narrow_window_holds_the_whole_page(visit, qwen_plan, width):
    page = visit(qwen_plan)
    page.set_viewport_size({"width": width, "height": 720})
    page.click("nav .match:has-text('attention')")
    body, details = page.locator("body"), page.locator(".details:visible")
    assert is_inside(details, body) and details.evaluate("x => x.scrollWidth <= x.clientWidth")
    for side in ("before", "after"):
        pane = page.locator(f".{side}:visible")
        canvas = pane.locator(".canvas")
        assert is_inside(pane, body) and all(is_inside(button, pane) for button in pane.locator("button").all())
        assert canvas.bounding_box()["width"] > 250 and canvas.bounding_box()["height"] > 120
        assert all(is_inside(box, canvas) for box in pane.locator(".box.selected").all())
    for key in ["Escape", "r"]:
        page.keyboard.press(key)
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_graph_of_several_bands_can_be_followed_across_them(visit, plan):
    nodes = [replace(node("n0", kind="input"), label="x"), *(node(f"n{i}", [f"n{i - 1}"]) for i in range(1, 450))]
    page = visit(with_graph(plan, [*nodes, node("last", ["n449", "n0"])]), "#view=g0&before=n399")
    assert page.locator(".before .box").count() == 451 and "in 2 bands" in page.locator(".before .bar").inner_text()
    assert "from x" in page.locator("[data-node=last] text").all_text_contents()
    for key, name in [("u", "n400"), ("u", "n401"), ("i", "n400"), ("i", "n399")]:
        page.keyboard.press(key)
        assert page.locator(".picked .name").text_content() == name
        assert is_inside(page.locator(".picked"), page.locator(".before .canvas"))
