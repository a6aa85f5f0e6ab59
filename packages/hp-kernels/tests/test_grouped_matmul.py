import re
import warnings

import pytest
import torch

from hp_kernels import grouped_matmul, grouped_workspace
from hp_kernels.grouped import tiles
from hp_testkit.cuda import CARDS, compiler, counting, needs_emulator, run_on

ROUTINGS = {
    "even": (300, 300, 300),
    "uneven": (0, 701, 1, 0, 2, 130, 3, 0),
    "all to the first": (900, 0, 0, 0),
    "all to the last": (0, 0, 0, 900),
    "many in one tile": (3, 1, 0, 2) * 9,
    "fewer rows than experts": (0,) * 11 + (2, 0, 1, 0),
    "one row": (0, 1),
    "one expert": (70,),
    "no rows": (0, 0),
}


def assert_equals_a_loop(counts, dtype, *, transposed, device="cpu", sizes=(40, 136)):
    """Return what the forward and the backward asked of the card, if there is one."""
    torch.manual_seed(0)
    x, grad = (torch.randn(sum(counts), size).to(dtype) for size in sizes)
    weights = torch.randn(len(counts), *sizes).to(dtype)
    weights = weights.mT.contiguous().mT if transposed else weights
    exact = [one.double().requires_grad_() for one in (x, weights)]
    out = torch.cat([rows @ matrix for rows, matrix in zip(exact[0].split(counts), exact[1], strict=True)])
    expected = out, *torch.autograd.grad(out, exact, grad.double())
    own, grad = [one.to(device).requires_grad_() for one in (x, weights)], grad.to(device)
    ends = torch.tensor(counts).cumsum(0, dtype=torch.int32).to(device)
    with counting() as used:
        out = grouped_matmul(*own, ends)
        found = out, *torch.autograd.grad(out, own, grad)
    assert found[2].stride() == weights.stride()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype and ours.shape == theirs.shape
        # A 16-bit result is rounded at most twice. Sums in fp32 round at each term.
        allowed = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 8)
        assert ((ours.cpu() - theirs).flatten(1).norm(dim=1) <= allowed * theirs.flatten(1).norm(dim=1)).all()
    return used


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_tiles_equal_a_loop_over_the_experts(routing, transposed, dtype):
    assert_equals_a_loop(ROUTINGS[routing], dtype, transposed=transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_large_weights_are_copied_in_slices(transposed, monkeypatch):
    whole = tiles.workspace(64, 8, 2000, 2000)
    monkeypatch.setattr(tiles, "_MOST_COPIED", 1)
    assert tiles.workspace(64, 8, 2000, 2000) < whole / 2
    assert_equals_a_loop(ROUTINGS["uneven"], torch.float32, transposed=transposed, sizes=(72, 136))


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"got \(3, 4\), \(2, 5, 4\), \(2,\)"):
        grouped_matmul(torch.ones(3, 4), torch.ones(2, 5, 4), torch.tensor([1, 3]))


def usage_of_every_routing(dtype):
    warnings.filterwarnings("error", ".*which is slower")
    assert_equals_a_loop((1, 2), dtype, transposed=False, device="cuda")  # This has the self-check.
    return [
        assert_equals_a_loop(counts, dtype, transposed=transposed, device="cuda")
        for counts in ROUTINGS.values()
        for transposed in (False, True)
        if sum(counts)
    ]


@needs_emulator
@pytest.mark.cards
@pytest.mark.parametrize(
    ("card", "dtype", "in_triton"),
    [("T4", torch.float16, False), ("A100", torch.bfloat16, True), ("4090", torch.float16, True)],
)
def test_a_card_multiplies_without_waiting(card, dtype, in_triton):
    for used in run_on(card, usage_of_every_routing, dtype, inductor=True):
        assert not used.waits
        assert used.launches == {"triton": 3} if in_triton else used.matmuls.keys() == {dtype}


def planned_and_held(rows, inputs, outputs):
    """Return both for the product, and for the weights' gradient."""
    shapes = (rows, inputs), (16, outputs, inputs), (rows, outputs)
    x, weights, y = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in shapes)
    ends = torch.arange(1, 17, dtype=torch.int32, device="cuda") * (rows // 16)
    found = []
    for run, planned in (
        (lambda: tiles.product(x, weights.mT, ends), grouped_workspace(x, weights.mT, ends)),
        (lambda: tiles.outer_products(y, x, ends), grouped_workspace(x.T, y, ends)),
    ):
        with counting() as used:
            kept = run()
        found.append((sum(planned), used.peak - torch.cuda.memory_allocated()))
        del kept
    return found


@needs_emulator
@pytest.mark.cards
@pytest.mark.parametrize("sizes", [(512, 512, 768), (8192, 256, 128)])
def test_the_tiles_hold_what_is_planned_for_them(sizes):
    for planned, held in run_on("T4", planned_and_held, *sizes):
        assert planned == pytest.approx(held, rel=0.15)


def with_a_faulty_kernel():
    from hp_kernels.grouped import triton_kernels

    real = triton_kernels.outer_products
    triton_kernels.outer_products = lambda *given: 1.1 * real(*given)
    with pytest.warns(UserWarning, match="Triton's grouped matmul is off on cuda:0.*other results"):
        assert_equals_a_loop(ROUTINGS["uneven"], torch.bfloat16, transposed=True, device="cuda")


@needs_emulator
@pytest.mark.cards
def test_tiles_take_the_place_of_a_faulty_kernel():
    run_on("A100", with_a_faulty_kernel, inductor=True)


def compiled_for_the_card():
    """Compile what Qwen3-30B-A3B and its adapters launch. Triton's own launcher specializes in this way."""
    compiler.install(interpret=False)
    import triton

    from hp_kernels.grouped import triton_kernels

    found = []

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.compile

        def compile(self, *arguments, **options):
            types, constants, aligned = {}, {}, {}
            for at, (parameter, value) in enumerate(zip(self.kernel.params, arguments, strict=True)):
                if isinstance(value, torch.Tensor):
                    types[parameter.name] = "*bf16" if value.is_floating_point() else "*i32"
                elif parameter.is_constexpr or value == 1:
                    types[parameter.name], constants[parameter.name] = "constexpr", value
                else:
                    types[parameter.name] = "i32"
                if parameter.name not in constants and (isinstance(value, torch.Tensor) or value % 16 == 0):
                    aligned[at,] = [["tt.divisibility", 16]]
            source = triton.compiler.ASTSource(self.kernel, types, constants, aligned)
            made = triton.compile(source, options=options)
            on_tensor_cores = bool(re.search(r"\b(wg)?mma\.", made.asm["ptx"]))
            found.append((compiler.measure("", made).spilled, on_tensor_cores, made.metadata.shared))

    for name in ("product_kernel", "outer_kernel"):
        setattr(triton_kernels, name, Compiling(getattr(triton_kernels, name)))
    ends = torch.empty(128, dtype=torch.int32, device="meta")
    for inputs, outputs in ((2048, 1536), (2048, 8), (8, 1536)):
        x, y = (torch.empty(32768, size, dtype=torch.bfloat16, device="meta") for size in (inputs, outputs))
        weights = x.new_empty(128, outputs, inputs)
        triton_kernels.product(x, weights.mT, ends)
        triton_kernels.product(y, weights, ends)
        triton_kernels.outer_products(y, x, ends)
    return found


@needs_emulator
@pytest.mark.cards
@pytest.mark.parametrize("card", ["A100", "4090", "H100"])
def test_the_kernels_use_tensor_cores_and_spill_nothing(card, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    spilled, on_tensor_cores, shared = zip(*run_on(card, compiled_for_the_card), strict=True)
    assert len(spilled) == 9 and not any(spilled) and all(on_tensor_cores), (spilled, on_tensor_cores)
    assert max(shared) <= CARDS[card].shared_memory
