"""Labels, the network and decoding."""

import grids
import jobs
import numpy as np
import pytest
import texts
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from onward import winograd
from onward.config import Config
from onward.recipes.tables import decoding, embedder, labels, loss, splitter
from onward.recipes.tables.filling import filled
from onward.recipes.tables.frame import Frame
from onward.recipes.tables.inputs import Training
from onward.recipes.tables.merger import Guide, Merger
from onward.recipes.tables.prediction import _without_unused_lines
from onward.recipes.tables.recurrences import AlternatingGRU, Pointing
from onward.recipes.tables.table import Cell, Table, Text, Unusable

CPU = torch.device("cpu")


def cells_of(spans):
    return [Cell(top, left, bottom + 1, right + 1) for left, top, right, bottom in spans]


def spans_of(cells):
    return [[cell.left, cell.top, cell.right - 1, cell.bottom - 1] for cell in cells]


def recipe_of(line):
    preset, *overrides = line.split()
    return Config().read(preset).override(overrides).recipe()[0]


@jobs.reference("tables", "span_labels")
def test_bands_and_separators(given, expected):
    layout, size = np.array(given["layout"]), (given["height"], given["width"])
    cells = decoding.search(grids.Oracle(layout), layout.shape, 1)
    table = Table([cell._replace(box=box) for cell, box in zip(cells, given["text_boxes"], strict=True)], 0)
    if not expected["valid"]:
        with pytest.raises(Unusable, match="column 2"):
            labels.bands(table, size)
        return
    assert spans_of(cells) == expected["cell_spans"]
    for axis, edges, length in zip(("row", "col"), labels.bands(table, size), size, strict=True):
        assert edges.reshape(-1, 2).tolist() == expected[f"{axis}_bg"]
        assert np.flatnonzero(labels.separators(edges, length)).tolist() == [
            pixel for span in expected[f"{axis}_fg"] for pixel in range(*span)
        ]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.floats(0.05, 3), st.integers(1, 8))
def test_scaled_bands_and_separators_keep_a_pixel_each(widths, factor, narrowest):
    edges = np.cumsum(widths * 2)
    length = max(round((edges[-1] + 1) * factor), len(edges) + 1)
    assert (np.diff(np.r_[0, labels.rescaled(edges, factor, length, narrowest), length]) > 0).all()
    assert (labels.rescaled(edges, 1, edges[-1] + 1) == edges).all()


@jobs.reference("tables", "splitter_lines")
def test_lines_at_inference(given, expected):
    logits = torch.tensor([given["logits"]], dtype=torch.float64)
    (profile,) = splitter.profile(logits, Frame([logits.shape[1:]], logits.shape[1:], CPU), 0).numpy()
    assert profile == pytest.approx(expected["profile"], abs=1e-8)
    assert splitter.lines_of(profile).tolist() == expected["lines"]


def test_margins_are_always_lines_and_no_band_is_thinner_than_the_narrowest():
    profile = np.zeros(40, np.float32)
    profile[[10, 25, 27]] = 0.9, 0.6, 0.8
    assert splitter.closed_lines(profile).tolist() == [0, 10, 25, 27, 39]
    assert splitter.closed_lines(profile, 2).tolist() == [0, 10, 27, 39]


def test_a_local_merger_learns_the_two_positions_that_end_a_cell_and_far_ones_are_not_heeded():
    cell = torch.tensor([[0, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 0]]).bool()
    assert (loss._with_next(cell) & ~cell).nonzero().tolist() == [[1, 3], [3, 1]]
    probabilities = np.array([[0.6, 0.6, 0.1, 1], [0.1, 1, 1, 1], [1, 1, 1, 1]])
    assert [cell[:4] for cell, _ in decoding.candidates(probabilities, probabilities > 0, True)] == [(0, 0, 1, 2)]


@jobs.reference("tables", "splitter_training")
def test_the_splitter_in_training(given, expected):
    logits, edges = torch.tensor(given["logits"]), [np.ravel(own) for own in given["bg"]]
    frame = Frame([logits.shape[1:]] * 2, logits.shape[1:], CPU)
    term = splitter.loss(logits, torch.tensor(np.stack([labels.separators(own, 12) for own in edges])), frame, 0, 1)
    assert term.total / term.count == pytest.approx(expected["loss"], abs=1e-5)
    found = map(labels.lines_to_train_on, splitter.profile(logits, frame, 0).numpy(), edges)
    assert [[own.tolist() for own in kind] for kind in zip(*found, strict=True)] == list(expected.values())[1:]


@jobs.reference("tables", "false_lines")
def test_false_lines_go_in_and_come_out_again(given, expected):
    truth = Table(cells_of(given["cell_spans"]), given["divide"])
    lines = ([np.array(given[f"{kind}{axis}_lines"]) for kind in ("", "false_")] for axis in ("row", "col"))
    table, rows, columns = labels.with_false_lines(truth, *lines)
    found = rows.tolist(), columns.tolist(), spans_of(table.cells), table.layout().tolist(), table.header
    assert found == tuple(expected.values())
    table, rows, columns = _without_unused_lines(table, rows, columns)
    assert (table, rows.tolist(), columns.tolist()) == (truth, given["row_lines"], given["col_lines"])


@jobs.reference("tables", "merge_candidates")
def test_candidates(given, expected):
    probabilities = np.array(given["probabilities"])
    free = np.arange(12).reshape(3, 4) >= np.ravel_multi_index(given["anchor"], (3, 4))
    cells, scores = zip(*decoding.candidates(probabilities, free), strict=True)
    assert spans_of(cells) == expected["rectangles"] and scores == pytest.approx(expected["scores"], abs=1e-8)


@jobs.reference("tables", "text_assignment")
def test_texts_join_cells(given, expected):
    boxes = [Text(tuple(text["box"]), text["text"]) for text in given["texts"]]
    cells = filled(cells_of(given["cell_spans"]), np.array(given["row_lines"]), np.array(given["col_lines"]), boxes)
    assert [cell.markup for cell in cells] == expected["cell_texts"]


def test_words_are_read_along_each_line_however_uneven_their_tops():
    words = {"two": (20, 0, 30, 9), "one": (0, 3, 10, 9), "four": (20, 12, 30, 19), "three": (0, 11, 10, 19)}
    lines = np.array([0, 40])
    (cell,) = filled([Cell(0, 0, 1, 1)], lines, lines, [Text(box, word) for word, box in words.items()])
    assert cell.markup == "one two three four"


@jobs.reference("tables", "merger")
def test_the_merger_in_training_and_step_by_step(given, expected):
    names = {"W_k": "key", "W_s": "start", "GRU1": "before", "GRU2": "after", "W_q": "query", "U_a": "attended"}
    names |= {"U_c": "covered", "v": "logit", "W_1": "classify.0", "W_2": "classify.2"}
    merger, weights = Merger(3, 3), {}
    for key, value in given["weights"].items():
        key = f"{names[key.split('.')[0]]}.{key.split('.')[1]}"
        weights[key] = torch.tensor(value).view_as(merger.state_dict()[key])
    merger.load_state_dict(weights)
    embeddings, layout = torch.tensor(given["E"]).permute(1, 2, 0), torch.tensor(given["layout"])
    (logits,), (masks,), (classes,) = merger(embeddings[None], layout[None], [4])
    torch.testing.assert_close(logits, torch.tensor(expected["merge_logits"]).flatten(1), atol=1e-5, rtol=0)
    merge = F.binary_cross_entropy_with_logits(logits, masks.float(), reduction="sum") / 4
    losses = [merge.item(), F.cross_entropy(classes, torch.tensor(given["cell_classes"])).item()]
    assert losses == pytest.approx([expected["merge_loss"], expected["class_loss"]], abs=1e-5)
    with torch.no_grad():
        guide = Guide(merger, embeddings)
        for step in range(4):
            assert guide.look().ravel() == pytest.approx(logits[step].sigmoid().numpy(), abs=1e-6)
            assert guide.follow([0], (layout == step)[None].numpy()) == [classes[step].argmax()]


def test_the_two_chains_have_the_gradients_of_their_values():
    def random(*shapes):
        return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    assert torch.autograd.gradcheck(AlternatingGRU.apply, random((3, 2, 2, 6), (2, 2), (2, 6, 2), (2, 6)))
    layout = torch.tensor([[[0, 1, 1], [0, 2, 3]], [[0, 1, -1], [-1, -1, -1]]])
    arguments = random((2, 6, 2), (4, 2, 2), (2,), (3, 3, 2, 2))
    assert torch.autograd.gradcheck(Pointing.apply, [*arguments, layout, [2, 2, 1, 1]])


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 4), st.integers(0, 1000))
def test_whatever_the_merger_says_the_cells_tile_the_grid(rows, columns, beam, seed):  # pitfall 36
    torch.manual_seed(seed)
    merger = Merger(4).requires_grad_(False)
    merger.logit.weight.mul_(10)
    covered = np.zeros((rows, columns), int)
    cells = decoding.search(Guide(merger, torch.randn(rows, columns, 4)), (rows, columns), beam)
    for cell in cells:
        covered[cell.span] += 1
    assert (covered == 1).all() and Table(cells, 0).shape == (rows, columns) and list(cells) == sorted(cells)


def test_a_beam_finds_what_greed_misses():
    class Regretful:
        """A tall first cell looks best, but nothing fits beside it."""

        def __init__(self):
            self.covered = np.zeros((1, 2, 2), bool)

        def look(self):
            def chances(covered):
                if not covered.any():
                    return [[0.9, 0.6], [0.7, 0.1]]
                return np.where(covered, 0, 0.01 if covered[1, 0] and not covered[0, 1] else 0.9 - 0.89 * covered[1, 0])

            return np.array([chances(covered) for covered in self.covered])

        def follow(self, parents, cells):
            self.covered = self.covered[parents] | cells
            return [0] * len(parents)

        def keep(self, paths):
            self.covered = self.covered[paths]

    assert [decoding.search(Regretful(), (2, 2), beam)[0][2:4] for beam in (1, 3)] == [(2, 1), (1, 2)]


def test_grid_features_are_torchvisions_roi_align():
    features, rows, columns = torch.randn(1, 2, 5, 6), np.array([0, 3, 21, 39]), np.array([2, 30, 47])
    ours = embedder.aligned(features, Frame([(40, 48)], (40, 48), CPU), embedder.Grids([rows], [columns], CPU), 2)
    boxes = [[columns[c], rows[r], columns[c + 1], rows[r + 1]] for r, c in np.ndindex(3, 2)]
    theirs = torchvision.ops.roi_align(features, [torch.tensor(boxes).float()], 3, 1 / 8, 2, aligned=False)
    torch.testing.assert_close(ours.flatten(0, 2), theirs.permute(0, 2, 3, 1).flatten(1))


@pytest.mark.parametrize("pays", [False, True])
def test_a_table_is_mirrored_about_its_own_edges(pays, monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_: pays)
    x, weight, frame = torch.randn(2, 3, 10, 12), torch.randn(4, 3, 3, 3), Frame([(10, 12), (6, 8)], (10, 12), CPU)
    alone = F.conv2d(F.pad(x[1:, :, :6, :8], [1] * 4, "reflect"), weight)
    torch.testing.assert_close(frame.convolve(x, weight, None)[1:, :, :6, :8], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", ["", f"{grids.PUBLISHED} backbone.norm=frozen text.name=encoder"])
def test_padding_changes_no_tables_loss_or_gradient(settings):
    grids.write()
    texts.save_encoder(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    recipe = recipe_of(f"{grids.TINY} {settings}")
    model, training = recipe.state()["model"], Training(recipe.survey.train, recipe.sizing, 1)
    samples = [training[index] for index in (0, 1, 5)]
    assert len({page.table.shape for _, page in samples}) > 1

    def sums(pixels, pages):
        terms = loss.terms(model, pixels, pages, recipe.loss)
        total = sum(term.total for term in terms.values())
        gradients = torch.autograd.grad(total, list(model.parameters()), allow_unused=True, materialize_grads=True)
        return torch.tensor([(t.total.item(), t.count) for t in terms.values()]), torch.cat(
            [g.flatten() for g in gradients]
        )

    canvas = torch.randint(256, (3, 80, 128, 3), dtype=torch.uint8)
    for own, (pixels, page) in zip(canvas, samples, strict=True):
        own[: page.size[0], : page.size[1]] = pixels[: page.size[0], : page.size[1]]
    alone = [sums(own[None, : page.size[0], : page.size[1]], [page]) for own, page in samples]
    for together, parts in zip(sums(canvas, [page for _, page in samples]), zip(*alone, strict=True), strict=True):
        torch.testing.assert_close(together, sum(parts), rtol=1e-4, atol=1e-5 * together.abs().max().item())


def test_the_published_network_has_the_published_size_and_takes_imagenets_resnet():
    recipe = recipe_of("tables/scitsr")
    vars(recipe)["found_facts"] = {}
    with torch.device("meta"):
        model, resnet = recipe.state()["model"], torchvision.models.resnet34()
    assert sum(parameter.numel() for parameter in model.parameters()) == 35_174_984
    shapes = [{k: v.shape for k, v in net.state_dict().items() if k[:3] != "fc."} for net in (model.backbone, resnet)]
    assert shapes[0] == shapes[1]
